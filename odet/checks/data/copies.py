"""The same picture twice: in one split, or in two."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np

from odet.checks.data.subject import Subject
from odet.data.annotations import Picture
from odet.data.pictures import Facts
from odet.data.problems import Example, Kind, Problem

_LISTED_TWICE = Kind(
    "duplicate-picture",
    "warning",
    "Pictures that are listed more than once",
    "List each once, with all its boxes.",
)
_COPIES = Kind(
    "duplicate-picture",
    "note",
    "Pictures that are copies of another in their split",
    "Delete the copies, unless those pictures should weigh more.",
)
_LEAK = Kind(
    "leak",
    "warning",
    "Pictures that are in {} too",
    "Take them out of one split, or the score flatters the model.",
)
_NAMESAKES_COMPARED = 20
_GREY_LEVELS = 6  # By how much saving again, or resizing, may change a thumbnail's pixel.
_BOX_SHIFT = 0.01  # And by how much of the picture it may move a box.


def check_copies(subjects: Sequence[Subject], facts: Mapping[str, Facts]) -> list[Problem]:
    problems = [problem for subject in subjects for problem in _check_within(subject, facts)]
    for first, second in combinations(subjects, 2):
        roles = {first.split.role, second.split.role}
        # A config's test split is often its validation split, on purpose.
        if len(roles - {None}) == 2 and ("train" in roles or not first.has_config):
            problems += _check_between(first, second, facts)
    return problems


def _check_within(subject: Subject, facts: Mapping[str, Facts]) -> list[Problem]:
    repeats, copies = [], []
    files: set[str] = set()
    by_content: dict[bytes, Picture] = {}
    for picture in subject.pictures:
        file = picture.file or picture.name
        digest = facts[file].digest if file in facts else b""
        if file in files:
            repeats.append(Example(file, picture))
        elif digest and (first := by_content.setdefault(digest, picture)) is not picture:
            copies.append(Example(f"{file} is {first.file}", picture))
        files.add(file)
    kind = _LISTED_TWICE.unless_rare(len(repeats), len(subject.pictures))
    return kind.found(subject.split.where, repeats) + _COPIES.found(subject.split.where, copies)


def _check_between(first: Subject, second: Subject, facts: Mapping[str, Facts]) -> list[Problem]:
    originals = dict(_resaved(first.pictures, second.pictures, facts))
    originals.update(_identical(first.pictures, second.pictures, facts))
    examples = []
    for index, original in sorted(originals.items()):
        picture = second.pictures[index]
        file, other = picture.file or picture.name, original.file or original.name
        examples.append(Example(file if file == other else f"{file} is {other}", picture))
    kind = replace(_LEAK, title=_LEAK.title.format(first.split.where))
    return kind.unless_rare(len(examples), len(second.pictures)).found(second.split.where, examples)


def _identical(
    originals: list[Picture], pictures: list[Picture], facts: Mapping[str, Facts]
) -> Iterator[tuple[int, Picture]]:
    """By file or content; or, unopened, by name and boxes."""
    real_folder = cache(os.path.realpath)

    def name_and_folder(picture: Picture) -> tuple[str, str]:
        folder, _, name = (picture.file or picture.name).replace("\\", "/").rpartition("/")
        return name, real_folder(folder) if picture.file else ""

    def digest(picture: Picture) -> Hashable:
        return (found := facts.get(picture.file or "")) and found.digest

    by_content = {digest(picture): picture for picture in originals}
    by_name = defaultdict(list)
    for original in originals:
        by_name[name_and_folder(original)[0]].append(original)
    for index, picture in enumerate(pictures):
        if digest(picture) and digest(picture) in by_content:
            yield index, by_content[digest(picture)]
            continue
        name, folder = name_and_folder(picture)
        for namesake in by_name.get(name, [])[:_NAMESAKES_COMPARED]:
            is_known_other = digest(picture) and digest(namesake)
            is_one_file = folder and folder == name_and_folder(namesake)[1]
            if is_one_file or (not is_known_other and _same_boxes(picture, namesake, shift=0)):
                yield index, namesake
                break


def _resaved(
    originals: list[Picture], pictures: list[Picture], facts: Mapping[str, Facts]
) -> Iterator[tuple[int, Picture]]:
    """Copies that were encoded again or resized: they look alike, and their boxes agree."""
    known, asked = (_thumbnails(listed, facts) for listed in (originals, pictures))
    if not (known and asked):
        return
    from scipy.spatial import KDTree  # Slow to import, and needless without opened pictures.

    tree = KDTree(_as_rows(known))
    _, nearest = tree.query(_as_rows(asked), k=3, p=np.inf, distance_upper_bound=_GREY_LEVELS)
    candidates = list(known)
    for index, rows in zip(asked, nearest.tolist(), strict=True):
        for original in (originals[candidates[row]] for row in rows if row < len(candidates)):
            if _same_boxes(pictures[index], original, shift=_BOX_SHIFT):
                yield index, original


def _thumbnails(pictures: list[Picture], facts: Mapping[str, Facts]) -> dict[int, bytes]:
    found = ((index, facts.get(picture.file or "")) for index, picture in enumerate(pictures))
    return {index: fact.thumbnail for index, fact in found if fact and fact.thumbnail}


def _as_rows(thumbnails: dict[int, bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(thumbnails.values()), np.uint8).reshape(len(thumbnails), -1)


def _same_boxes(one: Picture, other: Picture, *, shift: float) -> bool:
    if not (one.width and other.width and 0 < len(one.instances) == len(other.instances)):
        return False
    first, second = (
        np.array([instance.corners for instance in p.instances]) / ((p.width, p.height) * 2)
        for p in (one, other)
    )
    return bool((np.abs(np.sort(first, axis=0) - np.sort(second, axis=0)) <= shift).all())
