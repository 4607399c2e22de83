"""Pair each annotation file with the picture of its name."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from odet.data.layouts.inventory import Inventory, nearest_first
from odet.data.names import stem_key


@dataclass(frozen=True, eq=False)
class Entry:
    annotation: Path | None
    """None for one of YOLO's backgrounds."""
    folder: Path
    """Where the picture is, or should be."""
    picture: str | None

    @property
    def path(self) -> Path:
        return self.annotation or self.folder / str(self.picture)

    @cached_property
    def stem(self) -> str:
        return stem_key(self.path.name)


def pair_with_pictures(
    files: list[Path], inventory: Inventory, *, with_backgrounds: bool
) -> list[Entry]:
    by_folder = defaultdict(list)
    for file in files:
        by_folder[file.parent].append(file)
    holders = inventory.folders_by_stem
    ranked = {
        folder: nearest_first(
            folder, (at for file in inside for at in holders.get(stem_key(file.name), ()))
        )
        for folder, inside in by_folder.items()
    }
    homes = {folders[0] for folders in ranked.values() if folders}
    entries = []
    for folder, inside in by_folder.items():
        home, *others = ranked[folder] or [folder]
        # A namesake in another folder's home is another picture.
        places = [home, *(other for other in others if other not in homes)]
        entries += [_pair(file, places, inventory) for file in inside]
    return entries + (_backgrounds(entries, inventory) if with_backgrounds else [])


def _pair(file: Path, places: list[Path], inventory: Inventory) -> Entry:
    for place in places:
        if name := inventory.finder(place).find_picture(file.stem):
            return Entry(file, place, name)
    return Entry(file, places[0], None)


def _backgrounds(entries: list[Entry], inventory: Inventory) -> list[Entry]:
    """To YOLO, a picture with no label file has no objects."""
    labelled = {(entry.folder, entry.stem) for entry in entries}
    return [
        Entry(None, folder, name)
        for folder in sorted({entry.folder for entry in entries})
        for name in inventory.pictures.get(folder, ())
        if (folder, stem_key(name)) not in labelled
    ]
