"""Choose the images of a dataset that are most likely to break a pipeline or a model."""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from ntpath import basename
from typing import Any

import numpy as np
from PIL import Image

from odet.config.budgets import Budgets
from odet.config.components import role_classes
from odet.data.built_datasets import built_sources, image_file_at, locate
from odet.data.problems import DataFinding
from odet.diagnostics.findings import Finding
from odet.diagnostics.tracebacks import describe
from odet.diagnostics.user_code import user_classes
from odet.framework import framework

# The search's budget counts boxes that are read from memory. It covers about 28,000 COCO images.
_SEARCH_BUDGET = 400_000
_COST_OF_AN_IMAGE = 5
_FACTOR_FOR_FILES = 16

_THIN = 2
_FAULTS_LOOKED_UP = 20  # The dataset may have left some of their images out.
_HEADERS_READ = 200
_MOST_PICKS_FOR_CLASSES = 40

Box = tuple[float, ...]


@dataclass(frozen=True)
class HardImage:
    index: int
    reason: str
    is_extreme: bool = True
    """If not, the image was picked only so that its classes occur."""
    has_boxes: bool = True
    is_demanding: bool = False
    """Whether it may take the most memory."""


@dataclass
class HardImages:
    picks: list[HardImage] = field(default_factory=list)
    """The extreme ones come first."""
    box_counts: list[int] = field(default_factory=list)
    """The number of boxes in each image that was searched."""
    is_complete: bool = True
    reached_time_limit: bool = False
    read_error: str | None = None
    """The first error that reading an image's annotations gave."""


@dataclass(frozen=True)
class _Summary:
    index: int
    labels: frozenset[int] = frozenset()
    boxes: int = 0
    ignored_boxes: int = 0
    smallest_side: float = np.inf
    width: int = 1
    height: int = 1
    oddities: frozenset[str] = frozenset()


# For each of these, the image with the highest value is picked, if that value is above 0.
_CASES: dict[str, Callable[[_Summary], float]] = {
    "most boxes": lambda image: image.boxes,
    "no boxes": lambda image: image.boxes == 0,
    "one box": lambda image: image.boxes == 1,
    "crowds or ignored boxes": lambda image: image.ignored_boxes,
}
# For each of these too, unless all images have the same value.
_EXTREMES: dict[str, Callable[[_Summary], float]] = {
    "smallest box": lambda image: 1 / max(image.smallest_side, 1e-9),
    "widest": lambda image: image.width / image.height,
    "tallest": lambda image: image.height / image.width,
    "smallest image": lambda image: 1 / (image.width * image.height),
    "last class": lambda image: max(image.labels, default=0),
}
_DEMANDING = {"most boxes", "widest", "tallest"}


def box_oddities(boxes: np.ndarray, width: float, height: float) -> dict[str, np.ndarray]:
    """For each thing that a transform or a loss may not expect of a box, which boxes have it."""
    start, end, size = boxes[:, :2], boxes[:, 2:], np.array([width, height])
    oddities = {
        "is inverted": end < start,
        "has no area": end == start,
        "lies wholly outside its image": (start >= size) | (end <= 0),
        "starts outside its image": start < 0,
        "ends outside its image": end > size,
        "is a pixel or two wide": end - start <= _THIN,
        "touches its image's far edge": end == size,
    }
    return {name: has_it.any(axis=1) for name, has_it in oddities.items()}


def choose_hard_images(
    dataset: Any, time_limit: float = Budgets.time_limit, findings: Iterable[Finding] = ()
) -> HardImages:
    """Search a dataset, which may be a wrapper. Of a large one, a fixed random part is searched.

    For each of the data's `findings`, however mild, an image that has the fault is picked too.
    """
    hard, faulty = HardImages(), _images_with_faults(dataset, findings)
    order = [*faulty.values(), *random.Random(0).sample(range(len(dataset)), len(dataset))]
    images = _search(dataset, order, time.monotonic() + time_limit, hard)
    hard.box_counts = [image.boxes for image in images]

    reasons: dict[_Summary, list[str]] = {}
    for reason, measure in (_CASES | _EXTREMES).items():
        values = list(map(measure, images))
        if max(values) > (0 if reason in _CASES else min(values)):
            reasons.setdefault(images[values.index(max(values))], []).append(reason)
    for cause, index in faulty.items():
        for image in (one for one in images[: len(faulty)] if one.index == index):
            reasons.setdefault(image, []).append(cause)
    first_with = {oddity: image for image in reversed(images) for oddity in sorted(image.oddities)}
    for oddity, image in first_with.items():
        reasons.setdefault(image, []).append(oddity)
    for reason, image in _unusual_colour_modes(dataset, images[:_HEADERS_READ]).items():
        reasons.setdefault(image, []).append(reason)
    for image, texts in reasons.items():
        is_demanding = not _DEMANDING.isdisjoint(texts)
        hard.picks.append(
            HardImage(image.index, ", ".join(texts), True, image.boxes > 0, is_demanding)
        )
    hard.picks += _cover_classes(images, list(reasons))
    hard.picks = hard.picks or [HardImage(images[0].index, "any", has_boxes=images[0].boxes > 0)]
    return hard


def _images_with_faults(dataset: Any, findings: Iterable[Finding]) -> dict[str, int]:
    """The index of one image for each cause. An error has stopped the run already."""
    causes_of: dict[str, list[str]] = {}
    for finding in findings:
        if isinstance(finding, DataFinding) and finding.severity != "error":
            for fault in finding.faults[:_FAULTS_LOOKED_UP]:
                causes_of.setdefault(basename(fault.image or ""), []).append(finding.cause)
    found: dict[str, int] = {}
    for index in range(len(dataset) if causes_of else 0):
        for cause in causes_of.pop(basename(image_file_at(dataset, index)), ()):
            found.setdefault(cause, index)
    return found


def _search(dataset: Any, order: list[int], deadline: float, hard: HardImages) -> list[_Summary]:
    """Read annotations until the budget is spent. How that went is noted in `hard`."""
    factors = {id(source): _cost_factor(source) for source in built_sources(dataset)}
    seen: dict[tuple[int, int], _Summary] = {}
    cost = 0
    for index in order:
        hard.reached_time_limit = bool(seen) and time.monotonic() > deadline
        if cost > _SEARCH_BUDGET or hard.reached_time_limit:
            hard.is_complete = False
            break
        source, inner = locate(dataset, index)
        if (id(source), inner) in seen:  # A wrapper repeats it.
            cost += 1
            continue
        try:
            image = _summarise(source, inner, index)
        except Exception as error:  # It counts as an image without boxes, so it may be drawn.
            image, hard.read_error = _Summary(index), hard.read_error or describe(error)
        seen[id(source), inner] = image
        cost += (_COST_OF_AN_IMAGE + image.boxes) * factors.get(id(source), 1)
    return list(seen.values())


def _cost_factor(source: Any) -> int:
    """An XML dataset opens a file for each image's annotations, and the user's own may."""
    has_own_reader = any(
        vars(cls).keys() & {"get_ann_info", "get_data_info"} for cls in user_classes(source)
    )
    opens_files = has_own_reader or isinstance(source, role_classes("voc dataset"))
    return _FACTOR_FOR_FILES if opens_files else 1


def _summarise(source: Any, inner: int, index: int) -> _Summary:
    image, annotation = (
        framework().listed_image(source, inner),
        framework().annotation_of(source, inner),
    )
    boxes = np.asarray(annotation["bboxes"], float).reshape(-1, 4)
    size = image.width or np.inf, image.height or np.inf
    odd = (name for name, has_it in box_oddities(boxes, *size).items() if has_it.any())
    masks = (_mask_oddity(mask) for mask in annotation.get("masks") or ())
    return _Summary(
        index,
        oddities=frozenset((*(f"a box that {name}" for name in odd), *filter(None, masks))),
        labels=frozenset(map(int, annotation["labels"])),
        boxes=len(boxes),
        ignored_boxes=len(annotation.get("bboxes_ignore", ())),
        smallest_side=float((boxes[:, 2:] - boxes[:, :2]).min(initial=np.inf)),
        width=max(image.width or 1, 1),
        height=max(image.height or 1, 1),
    )


def _mask_oddity(mask: Any) -> str | None:
    if isinstance(mask, dict):
        return "a run-length mask"
    if not isinstance(mask, list):
        return None
    return "a mask in several parts" if len(mask) > 1 else None if mask else "an empty mask"


def _unusual_colour_modes(dataset: Any, images: list[_Summary]) -> dict[str, _Summary]:
    """One image of each colour mode other than RGB."""
    first: dict[str, _Summary] = {}
    for image in images:
        try:
            with Image.open(image_file_at(dataset, image.index)) as opened:
                first.setdefault(opened.mode, image)
        except (OSError, ValueError, Image.DecompressionBombError):
            continue  # The checks of the data report files that cannot be read.
    first.pop("RGB", None)
    return {"grey" if mode == "L" else f"{mode} pixels": image for mode, image in first.items()}


def _cover_classes(images: list[_Summary], picked: list[_Summary]) -> list[HardImage]:
    """For each class that is still absent, rarest first, the image that adds the most classes."""
    counts = Counter(label for image in images for label in image.labels)
    absent = set(counts).difference(*(image.labels for image in picked))
    picks: list[HardImage] = []
    while absent and len(picks) < _MOST_PICKS_FOR_CLASSES:
        label = min(absent, key=counts.__getitem__)
        candidates = (image for image in images if label in image.labels)
        best = max(candidates, key=lambda image: len(image.labels & absent))
        picks.append(HardImage(best.index, f"label {label}", is_extreme=False))
        absent -= best.labels
    return picks
