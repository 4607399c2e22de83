"""Pair each annotation file with the picture of its name."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from odet.data.finder import PICTURE_SUFFIXES
from odet.data.layouts.inventory import Claim, Inventory, annotated_stem, nearest_first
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
        return annotated_stem(self.annotation) if self.annotation else stem_key(self.path.name)


def pair_with_pictures(
    files: list[Path], inventory: Inventory, *, with_backgrounds: bool
) -> list[Entry]:
    by_folder = defaultdict(list)
    for file in files:
        by_folder[file.parent].append(file)
    holders = inventory.folders_by_stem
    ranked = {
        folder: nearest_first(
            folder, (at for file in inside for at in holders.get(annotated_stem(file), ()))
        )
        for folder, inside in by_folder.items()
    }
    homes = {folders[0] for folders in ranked.values() if folders}
    claims = {
        folder: Claim(folder, ranked[folder][0], set(map(annotated_stem, inside)))
        for folder, inside in by_folder.items()
        if ranked[folder]
    }
    entries = []
    for folder, inside in by_folder.items():
        is_astray = folder not in claims or claims[folder].yields_to(claims.values())
        home, *others = [folder] if is_astray else ranked[folder]
        # A namesake in another folder's home is another picture.
        places = [home, *(other for other in others if other not in homes)]
        entries += [_pair(file, places, inventory) for file in inside]
    return entries + (_backgrounds(entries, inventory) if with_backgrounds else [])


def _pair(file: Path, places: list[Path], inventory: Inventory) -> Entry:
    for place in places:
        finder = inventory.finder(place)
        is_whole_name = file.stem.lower().endswith(PICTURE_SUFFIXES)
        if name := finder.find_picture(file.stem) or (is_whole_name and finder.find(file.stem)):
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
