"""Take some of a folder's splits as one, or a share of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from odet.data.annotations import Annotations
from odet.data.balancing import balanced_splits
from odet.data.formats.coco import SHARED_ANNOTATION_ID
from odet.data.layouts import read_folder
from odet.data.names import words
from odet.data.remembering import known_folders
from odet.data.splits import Split
from odet.findings import OdetError, did_you_mean


def splits_in(folder: Path, pictures: Path | None) -> list[Split]:
    known = known_folders()
    if (folder, pictures) not in known:
        try:
            known[folder, pictures] = read_folder(folder, pictures, keep_records=True)[0]
        except OdetError as error:  # As a config's, a wrong path is no wrong usage.
            raise OdetError.of(error.finding) from None
    return known[folder, pictures]


def named_split(splits: Sequence[Split], name: str) -> Split:
    """`valid` and `Val` name the split that `odet check` calls `val`."""
    for split in splits:
        if words(split.name) == words(name):
            return split
    raise OdetError(
        f"The folder has no split named {name!r}.",
        code="missing-data",
        where=splits[0].where,
        remedy=did_you_mean(name, (split.name for split in splits), f"It has {listing(splits)}."),
    )


def listing(splits: Sequence[Split]) -> str:
    return ", ".join(f"{one.name} ({len(one.annotations.pictures):,} pictures)" for one in splits)


def all_classes(splits: Sequence[Split]) -> list[str]:
    return list(dict.fromkeys(name for split in splits for name in split.annotations.classes))


@dataclass(frozen=True)
class Selection:
    """A data set's `folder_split`."""

    names: Sequence[str] = ()
    """Empty for all."""
    without: float = 0
    only: float = 0
    """The share that is held out: the same pictures, whichever of the two names it."""

    def of(self, folder: Path, pictures: Path | None, classes: Sequence[str]) -> Split:
        """Its classes begin with `classes`, so that those are its first labels."""
        splits = splits_in(folder, pictures)
        chosen = [named_split(splits, name) for name in self.names] or splits
        kept = [picture for split in chosen for picture in split.annotations.pictures]
        if share := self.without or self.only:
            parts = balanced_splits([[one] for one in kept], {"in": 1 - share, "out": share}, 0)
            kept = parts["out" if self.only else "in"]
        annotations = Annotations(list(dict.fromkeys([*classes, *all_classes(chosen)])), kept)
        problems = [
            problem
            for split in chosen
            for problem in split.problems
            if not problem.finding.message.startswith(
                SHARED_ANNOTATION_ID.title
            )  # It gets new ids.
        ]
        first = chosen[0]
        return Split(first.name, first.role, first.format, first.where, annotations, problems)
