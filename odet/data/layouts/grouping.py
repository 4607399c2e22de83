"""Sort annotation files into splits: by a data.yaml, by lists of names, or by their folders."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from odet.data.formats.faults import MISSING_FILE
from odet.data.formats.voc import listed_name
from odet.data.layouts.inventory import Inventory, distance
from odet.data.layouts.pairing import Entry
from odet.data.names import Role, fold, path_parts, role_of
from odet.data.parsing import numbered_lines
from odet.data.problems import Kind, Tally

_CLASS_FLAG = re.compile(r"\s-?[01]$")  # As in VOC's lists for one class, which are no splits.
_UNLISTED = Kind(
    "unlisted-picture",
    "note",
    "Labelled pictures that are in no split",
    "Add them to a split's list, if they are meant to be used.",
)
_NO_SUCH_SPLIT = Kind(
    "missing-data",
    "warning",
    "Places that the data.yaml names, and that have no labelled pictures here",
    "Correct the paths, restore the labels, or take the places out.",
)


@dataclass
class Group:
    name: str
    role: Role | None
    where: str
    entries: list[Entry] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)


def group_entries(
    entries: list[Entry], inventory: Inventory, settings: dict[Path, Any], lists: list[Path]
) -> list[Group]:
    sorter = _Sorter(entries, inventory)
    named = sorter.by_settings(*next(iter(settings.items()))) if settings else []
    groups = [group for group in named if group.entries] or sorter.by_lists(lists)
    placed = {entry for group in groups for entry in group.entries}
    # A picture with neither a label file nor a place on a list is just a picture.
    rest = [entry for entry in entries if entry not in placed and (entry.annotation or not groups)]
    groups += sorter.by_folders(rest, are_unlisted=bool(groups))
    for place in sorter.empty_places:
        groups[0].tally.add(_NO_SUCH_SPLIT, place)
    return groups


class _Sorter:
    def __init__(self, entries: list[Entry], inventory: Inventory) -> None:
        self._entries, self._inventory = entries, inventory
        self.empty_places: list[str] = []
        self._by_stem = defaultdict(list)
        for entry in entries:
            self._by_stem[entry.stem].append(entry)

    def by_settings(self, file: Path, settings: dict[str, Any]) -> list[Group]:
        groups = []
        for key, value in settings.items():
            if value and key in ("train", "val", "valid", "test"):
                groups.append(group := Group(key, role_of(key), f"{file}: {key}"))
                for place in value if isinstance(value, list) else [value]:
                    known = len(group.entries)
                    self._add_place(file.parent, f"{settings.get('path') or '.'}/{place}", group)
                    # Roboflow names a test split whether or not it exports one.
                    if len(group.entries) == known and key != "test":
                        self.empty_places.append(f"{group.where}: {place}")
        return groups

    def _add_place(self, top: Path, path: str, group: Group) -> None:
        finder = self._inventory.finder(top)
        if listing := finder.find(path):
            self._add_listed(Path(finder.path(listing)), group)
        elif folder := finder.find_folder(path):
            group.entries += [e for e in self._entries if e.folder.is_relative_to(folder)]

    def by_lists(self, lists: list[Path]) -> list[Group]:
        groups = []
        for file in lists:
            name = self._inventory.label(file.with_suffix(""))
            self._add_listed(file, group := Group(name, role_of(file.stem), str(file)))
            groups += [group] if group.entries else []
        return [group for group in groups if not _is_a_union(group, groups)]

    def by_folders(self, entries: list[Entry], *, are_unlisted: bool) -> list[Group]:
        by_role = defaultdict(list)
        for entry in entries:
            role = self._inventory.role(entry.path.parent) or self._inventory.role(entry.folder)
            by_role[None if are_unlisted else role].append(entry)
        groups = []
        for role, members in by_role.items():
            where = os.path.commonpath([(e.annotation or members[0].path).parent for e in members])
            name = "unlisted" if are_unlisted else role or self._inventory.label(Path(where))
            groups.append(group := Group(name, role, where or ".", members))
            for entry in members if are_unlisted else ():
                group.tally.add(_UNLISTED, str(entry.path))
        return groups

    def _add_listed(self, file: Path, group: Group) -> None:
        lines = [(number, line) for number, line in numbered_lines(file) if line[0] != "#"]
        if all(_CLASS_FLAG.search(line) and not self._named(line) for _, line in lines):
            return
        for number, line in lines:
            if namesakes := self._named(line) or self._named(listed_name(line)):
                group.entries.append(_nearest(namesakes, file / line))
            else:
                group.tally.add(MISSING_FILE, f"{file}, line {number}: {line}")

    def _named(self, name: str) -> list[Entry]:
        return self._by_stem.get(fold("".join(path_parts(name)[-1:])), [])


def _nearest(namesakes: list[Entry], listed: Path) -> Entry:
    if len(namesakes) == 1:
        return namesakes[0]
    return min(namesakes, key=lambda entry: distance(listed, entry.path))


def split_lists(inventory: Inventory, own: list[Path], others: list[Path]) -> list[Path]:
    """The lists that may name the annotation files `own`: not those nearer to another format's."""
    own_above, others_above = (
        {above for folder in {file.parent for file in files} for above in (folder, *folder.parents)}
        for files in (own, others)
    )
    labels = {*own, *others}
    return [
        file
        for file in inventory.files(".txt")
        if file not in labels and _may_be_a_list(file)
        if next(at for at in file.parents if at in own_above or at in others_above) in own_above
    ]


def _may_be_a_list(file: Path) -> bool:
    if fold(file.parent.parent.name) == "imagesets":  # Its other folders are for other tasks.
        return fold(file.parent.name) == "main"
    return role_of(file.stem) is not None


def _is_a_union(group: Group, groups: list[Group]) -> bool:
    """Such as VOC's trainval, which would look like a leak beside its parts."""
    members = set(group.entries)
    parts = [other for other in groups if other is not group and members > set(other.entries)]
    return {"train", "val"} <= {part.role for part in parts}
