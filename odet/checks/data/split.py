"""One split as the checks see it: its boxes as arrays, and which of them training would use."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from odet.data.annotations import Instance, describe
from odet.data.problems import DataFinding, Example, FaultType
from odet.data.splits import Split

Flags = NDArray[np.bool_]
BUILT = "built"
"""The format of a split that its own dataset class has read, and perhaps filtered."""
LEAST_SIDE = 32  # MMDetection 2 does not train on a smaller image.


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    """How a config uses a split. A folder has no config, and is taken as a recipe reads it."""

    key: str | None = None
    """Where the dataset is in the config, such as `data.train`."""
    classes: tuple[str, ...] | None = None
    masks: Literal["bitmaps", "polygons"] | None = None
    drops_empty_images: bool = True
    least_box_side: float = 0
    least_image_side: int = LEAST_SIDE
    """`XMLDataset`'s `min_size`."""
    filters_boxes: bool = False
    """Whether a transform removes empty boxes."""
    evaluates_every_class: bool = False
    """Whether evaluation looks up each class that the model can predict."""
    opens_images: bool = True
    """False if the user's own loader reads the images, since it may do so in any way."""
    applies_orientation: bool = True
    """Whether the loader rotates an image by its EXIF orientation."""
    loads_unchanged: bool = False
    """Whether the loader keeps an image's own type of pixels."""
    is_folder: bool = False
    """Whether a `FolderDataset` reads it, which filters every format as `CocoDataset` does."""


@dataclass(frozen=True)
class DropReason:
    """Why MMDetection leaves an image or a box out of training."""

    json_key: str
    text: str
    is_intended: bool = False
    """Whether the user asked for it, in the config or in the annotations."""
    remedy: str = ""


_NO_BOX = DropReason(
    "with no box of a class in use",
    "images with no box of a class in use",
    remedy="filter_empty_gt=False keeps images without boxes.",
)
_UNUSED_CLASS = DropReason(
    "of a class not in use",
    "boxes of a class not in use",
    is_intended=True,
    remedy="`classes` says which classes are in use.",
)
_IN_DROPPED_IMAGE = DropReason("in a dropped picture", "boxes in a dropped image")
_EMPTY = DropReason("under a pixel wide or high", "boxes under a pixel wide or high")
_OUTSIDE = DropReason("outside their picture", "boxes outside their image")
_CROWD = DropReason("marked as a crowd", "boxes marked as a crowd", is_intended=True)
_IGNORED = DropReason("marked to be ignored", "boxes marked to be ignored", is_intended=True)
_DIFFICULT = DropReason("marked as difficult", "boxes marked as difficult", is_intended=True)
_UNDER_MIN_SIZE = DropReason("under min_size", "boxes under min_size", is_intended=True)


class CheckedSplit:
    """An element of `context.data.splits`. `name` and `images` are public, for users' checks.

    Each array has a row for each of `instances`, unless its name says that it is about images.
    """

    def __init__(self, split: Split, settings: SplitSettings | None = None) -> None:
        self.name, self.images = split.name, split.annotations.images
        self.role, self.format, self.where = split.role, split.format, split.where
        self.annotations, self.problems = split.annotations, split.problems
        self.settings = settings or SplitSettings()

        self.instances = [instance for image in self.images for instance in image.instances]
        counts = [len(image.instances) for image in self.images]
        self.image_index = np.repeat(np.arange(len(counts)), counts)
        self.boxes = np.fromiter(chain.from_iterable(self._each("box")), float).reshape(-1, 4)
        labels = {name: label for label, name in enumerate(split.annotations.classes)}
        self.labels = np.fromiter(map(labels.__getitem__, self._each("class_name")), np.intp)
        sides = chain.from_iterable((image.width, image.height) for image in self.images)
        self.image_sizes = np.fromiter(sides, np.int32).reshape(-1, 2)

    @property
    def has_config(self) -> bool:
        return self.settings.key is not None

    @property
    def is_for_training(self) -> bool:
        return self.role in ("train", None)

    @property
    def has_known_filters(self) -> bool:
        """Whether it is trained on, and odet can tell what its dataset class would leave out."""
        return self.is_for_training and self.format != BUILT

    @cached_property
    def class_counts(self) -> dict[str, int]:
        classes = self.annotations.classes
        counts = np.bincount(self.labels, minlength=len(classes))
        return dict(zip(classes, counts.tolist(), strict=True))

    @cached_property
    def bounds(self) -> NDArray[np.int32]:
        """The width and height of each box's image."""
        return self.image_sizes[self.image_index]

    @cached_property
    def has_used_class(self) -> Flags:
        classes, used = self.annotations.classes, self.settings.classes
        return np.array([not used or name in used for name in classes], bool)[self.labels]

    @cached_property
    def is_checkable(self) -> Flags:
        """The boxes of a class in use whose image has a known size."""
        return self.has_used_class & (self.bounds[:, 0] > 0)

    @cached_property
    def is_empty(self) -> Flags:
        return self.is_checkable & ((self.boxes[:, 2] < 1) | (self.boxes[:, 3] < 1))

    @cached_property
    def share_inside(self) -> NDArray[np.float64]:
        """The share of each box's area that lies inside its image."""
        share = np.ones(len(self.instances))
        with np.errstate(all="ignore"):
            for axis in (0, 1):
                start, size = self.boxes[:, axis], self.boxes[:, axis + 2]
                inside = np.minimum(start + size, self.bounds[:, axis]) - np.maximum(start, 0)
                share *= inside.clip(0) / size
        return share

    @cached_property
    def dropped_images(self) -> dict[DropReason, Flags]:
        """The images that MMDetection leaves out of training."""
        if not self.has_known_filters:
            return {}
        shortest = self.image_sizes.min(axis=1, initial=(least := self.settings.least_image_side))
        boxes = np.bincount(self.image_index[self.has_used_class], minlength=len(self.images))
        return _by_first_reason(
            {
                _NO_BOX: (boxes == 0) & self.settings.drops_empty_images,
                _small_image(least): (shortest > 0) & (shortest < least),
            }
        )

    @cached_property
    def dropped_boxes(self) -> dict[DropReason, Flags]:
        """The boxes that MMDetection would not train on."""
        reasons = {
            _UNUSED_CLASS: ~self.has_used_class,
            _IN_DROPPED_IMAGE: ~self.is_image_kept[self.image_index],
        }
        is_folder = self.settings.is_folder or not self.has_config
        if is_folder or self.format not in ("VOC", BUILT):  # XMLDataset keeps faulty boxes.
            reasons[_EMPTY] = self.is_empty
            reasons[_OUTSIDE] = self.is_checkable & (self.share_inside == 0)
            reasons[_CROWD] = np.fromiter(self._each("crowd"), bool)
            reasons[_IGNORED] = np.fromiter(self._each("ignored"), bool)
            if is_folder:
                reasons[_DIFFICULT] = np.fromiter(self._each("difficult"), bool)
        else:
            reasons[_DIFFICULT] = np.fromiter(self._each("difficult"), bool)
            if least := self.settings.least_box_side:
                reasons[_UNDER_MIN_SIZE] = self.boxes[:, 2:].min(axis=1) < least
        return _by_first_reason(reasons)

    @cached_property
    def is_image_kept(self) -> Flags:
        return _none_of(self.dropped_images, len(self.images))

    @cached_property
    def is_box_kept(self) -> Flags:
        return _none_of(self.dropped_boxes, len(self.instances))

    @cached_property
    def reaches_model_empty(self) -> Flags:
        """The boxes that are trained on with no area. One of them can make a loss infinite."""
        is_unfiltered = self.is_for_training and not self.settings.filters_boxes
        has_no_area = self.is_empty | (self.is_checkable & (self.share_inside == 0))
        return has_no_area & self.is_box_kept & is_unfiltered

    @property
    def drop_counts(self) -> dict[DropReason, int]:
        """How many images, and then how many boxes, are dropped for each reason."""
        dropped = self.dropped_images | self.dropped_boxes
        return {reason: int(rows.sum()) for reason, rows in dropped.items()}

    def box_findings(
        self, fault: FaultType, rows: Flags | list[int], detail: Callable[[int], str] | None = None
    ) -> list[DataFinding]:
        """One finding for these boxes, if there are any. `detail` describes the box of a row."""
        indices = rows if isinstance(rows, list) else np.flatnonzero(rows)
        among = None if self.reaches_model_empty[indices].any() else len(self.instances)
        return fault.findings(self.where, self._examples(indices, detail), among)

    def _examples(
        self, indices: Iterable[int], detail: Callable[[int], str] | None
    ) -> Iterator[Example]:
        for index in indices:
            image, instance = self.images[self.image_index[index]], self.instances[index]
            size = f"{image.width}x{image.height}"
            text = detail(index) if detail else f"{self._box_text(instance)} in {size}"
            yield Example(f"{describe(image, instance)}: {text}", image, instance)

    def _box_text(self, instance: Instance) -> str:
        if self.format == "COCO":
            return "bbox [{:g}, {:g}, {:g}, {:g}]".format(*instance.box)
        return "({:g}, {:g}) to ({:g}, {:g})".format(*instance.corners)

    def _each(self, name: str) -> Iterator[Any]:
        return map(attrgetter(name), self.instances)


def _by_first_reason(reasons: dict[DropReason, Flags]) -> dict[DropReason, Flags]:
    """Count each row under the first reason that applies to it, and omit unused reasons."""
    result: dict[DropReason, Flags] = {}
    for reason, rows in reasons.items():
        if (remaining := rows & _none_of(result, len(rows))).any():
            result[reason] = remaining
    return result


def _none_of(reasons: dict[DropReason, Flags], length: int) -> Flags:
    return ~np.logical_or.reduce([np.zeros(length, bool), *reasons.values()])


def _small_image(side: int) -> DropReason:
    return DropReason(f"under {side} pixels a side", f"images with a side under {side} pixels")
