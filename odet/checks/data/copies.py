"""Check for images that appear twice, within one split or across two."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np

from odet.checks.context import Context
from odet.checks.data.split import CheckedSplit
from odet.data.annotations import ImageRecord
from odet.data.images import ImageFacts
from odet.data.problems import DataFinding, Example, FaultType
from odet.diagnostics.findings import Finding
from odet.diagnostics.registry import Code, register_check

_LISTED_TWICE = FaultType(
    "duplicate-picture/listed-twice",
    "warning",
    "Images that are listed more than once",
    "List each once, with all its boxes.",
)
_COPIES = FaultType(
    "duplicate-picture/copy",
    "note",
    "Images that are copies of another in their split",
    "Delete the copies, unless those images should weigh more.",
)
_LEAK = FaultType(
    "leak",
    "warning",
    "Images that are in {} too",
    "Take them out of one split, or the metrics will overrate the model.",
)
_MOST_COMPARED = 20  # Of the images that share a file name.
_GREY_LEVELS = 6  # By how much saving again, or resizing, may change a thumbnail's pixel.
_BOX_SHIFT = 0.01  # By what share of the image's size it may move a box.


@register_check(
    stage="data",
    codes={
        "duplicate-picture/listed-twice": Code(
            "A split lists an image file twice. It is a warning, or a note while it is rare.",
            example="Two entries of `images` have the same `file_name`.",
            fix="List the image once, with all its boxes.",
        ),
        "duplicate-picture/copy": Code(
            "An image is a copy of another in its split, under another name. It is a note.",
            example="`0042.jpg` and `0042 (1).jpg` have the same bytes.",
            fix="Delete the copy, unless that image should weigh more.",
        ),
    },
)
def check_copies_within_a_split(context: Context) -> Iterator[Finding]:
    facts = context.data.facts
    for split in context.data.splits:
        repeats, copies = [], []
        files: set[str] = set()
        by_content: dict[bytes, ImageRecord] = {}
        for image in split.images:
            file = image.file or image.name
            digest = facts[file].digest if file in facts else b""
            if file in files:
                repeats.append(Example(file, image))
            elif digest and (first := by_content.setdefault(digest, image)) is not image:
                copies.append(Example(f"{file} is {first.file}", image))
            files.add(file)
        fault = _LISTED_TWICE.unless_rare(len(repeats), len(split.images))
        yield from fault.findings(split.where, repeats, len(split.images))
        yield from _COPIES.findings(split.where, copies)


@register_check(
    stage="data",
    codes={
        "leak": Code(
            "An image is in two splits, so the metrics overrate the model. It is a warning, or a "
            "note while it is rare.",
            example="A validation image was resized, renamed and added to the training split.",
            fix="Take it out of one split. `odet convert --split` keeps exact copies together.",
        )
    },
)
def check_leaks(context: Context) -> Iterator[Finding]:
    for first, second in combinations(context.data.splits, 2):
        roles = {first.role, second.role}
        # A config's test split is often its validation split, on purpose.
        if len(roles - {None}) == 2 and ("train" in roles or not first.has_config):
            yield from _leaks(first, second, context.data.facts)


def _leaks(
    first: CheckedSplit, second: CheckedSplit, facts: Mapping[str, ImageFacts]
) -> list[DataFinding]:
    originals = dict(_resaved(first.images, second.images, facts))
    originals.update(_identical(first.images, second.images, facts))
    examples = []
    for index, original in sorted(originals.items()):
        image = second.images[index]
        file, other = image.file or image.name, original.file or original.name
        examples.append(Example(file if file == other else f"{file} is {other}", image))
    fault = replace(_LEAK, title=_LEAK.title.format(first.where))
    total = len(second.images)
    return fault.unless_rare(len(examples), total).findings(second.where, examples, total)


def _identical(
    originals: list[ImageRecord], images: list[ImageRecord], facts: Mapping[str, ImageFacts]
) -> Iterator[tuple[int, ImageRecord]]:
    """Copies with the same file or bytes. Unopened images match by file name and boxes."""
    real_folder = cache(os.path.realpath)

    def name_and_folder(image: ImageRecord) -> tuple[str, str]:
        folder, _, name = (image.file or image.name).replace("\\", "/").rpartition("/")
        return name, real_folder(folder) if image.file else ""

    def digest(image: ImageRecord) -> Hashable:
        return (found := facts.get(image.file or "")) and found.digest

    by_content = {digest(image): image for image in originals}
    by_name = defaultdict(list)
    for original in originals:
        by_name[name_and_folder(original)[0]].append(original)
    for index, image in enumerate(images):
        if digest(image) and digest(image) in by_content:
            yield index, by_content[digest(image)]
            continue
        name, folder = name_and_folder(image)
        for candidate in by_name.get(name, [])[:_MOST_COMPARED]:
            are_known_to_differ = digest(image) and digest(candidate)
            is_one_file = folder and folder == name_and_folder(candidate)[1]
            if is_one_file or (not are_known_to_differ and _same_boxes(image, candidate, shift=0)):
                yield index, candidate
                break


def _resaved(
    originals: list[ImageRecord], images: list[ImageRecord], facts: Mapping[str, ImageFacts]
) -> Iterator[tuple[int, ImageRecord]]:
    """Copies that were encoded again or resized: they look alike, and their boxes agree."""
    known, asked = (_thumbnails(listed, facts) for listed in (originals, images))
    if not (known and asked):
        return
    from scipy.spatial import KDTree  # Slow to import, and needless without opened images.

    tree = KDTree(_as_rows(known))
    _, nearest = tree.query(_as_rows(asked), k=3, p=np.inf, distance_upper_bound=_GREY_LEVELS)
    candidates = list(known)
    for index, rows in zip(asked, nearest.tolist(), strict=True):
        for original in (originals[candidates[row]] for row in rows if row < len(candidates)):
            if _same_boxes(images[index], original, shift=_BOX_SHIFT):
                yield index, original


def _thumbnails(images: list[ImageRecord], facts: Mapping[str, ImageFacts]) -> dict[int, bytes]:
    found = ((index, facts.get(image.file or "")) for index, image in enumerate(images))
    return {index: fact.thumbnail for index, fact in found if fact and fact.thumbnail}


def _as_rows(thumbnails: dict[int, bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(thumbnails.values()), np.uint8).reshape(len(thumbnails), -1)


def _same_boxes(one: ImageRecord, other: ImageRecord, *, shift: float) -> bool:
    if not (one.width and other.width and 0 < len(one.instances) == len(other.instances)):
        return False
    first, second = (
        np.divide([each.corners for each in image.instances], (image.width, image.height) * 2)
        for image in (one, other)
    )
    return bool((np.abs(np.sort(first, axis=0) - np.sort(second, axis=0)) <= shift).all())
