"""The training transforms that a recipe adds, under the names `odet.RandomTile` and so on.

MMDetection's own cannot be added to just any pipeline: its mosaic and affine transform refuse
masks and change the image's size, and its colour transforms swap channels or need 8-bit pixels.
Each backend registers subclasses that have its `Layout`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import mmcv
import numpy as np
from PIL import Image
from torchvision import transforms

Sample = dict[str, Any]

_LEAST_VISIBLE = 0.3
"""An object that is cut off keeps its box if this share of it is left."""
_GREY = 114
_NO_CLASS = 255  # In a segmentation map.
_HUE_PER_STRENGTH = 0.05


@dataclass(frozen=True)
class Objects:
    """The keys of one kind of boxes in a sample, and of what has a row for each of them."""

    boxes: str
    arrays: Sequence[str]
    masks: str | None


class Layout(Protocol):
    """How a generation of MMDetection keeps annotations in a sample."""

    bitmap_masks: type

    def objects(self, sample: Sample) -> Iterable[Objects]: ...

    def maps(self, sample: Sample) -> Iterable[str]:
        """The keys of its segmentation maps."""

    def targets(self, sample: Sample) -> np.ndarray:
        """The corners of the boxes that are learnt, and not ignored."""

    def corners(self, boxes: Any) -> np.ndarray: ...

    def boxes_like(self, boxes: Any, corners: np.ndarray) -> Any: ...

    def shape(self, image: np.ndarray) -> tuple[int, ...]:
        """The value of `img_shape`."""


@dataclass
class RandomTile:
    """Cut a square of `size` pixels out of the image, or less if the image is smaller."""

    layout: ClassVar[Layout]
    size: int
    allow_empty: bool = False
    """Whether the tile may lie anywhere. Otherwise it holds one of the boxes, if there are any."""

    def __call__(self, sample: Sample) -> Sample:
        whole, boxes = _size_of(sample), self.layout.targets(sample)
        size = np.minimum(whole, self.size)
        first, last = np.zeros(2, int), whole - size
        if len(boxes) and not self.allow_empty:
            box = boxes[np.random.randint(len(boxes))]
            # Between these, the tile covers the box, or a larger box covers the tile.
            limits = np.sort([box[:2], box[2:] - size], axis=0).round().astype(int)
            first, last = limits.clip(first, last)
        corner = np.random.randint(first, last + 1)
        patch = _Patch(sample, corner, size, np.zeros(2, int))
        tile = _assembled(self.layout, sample, size, [patch])
        return tile | {"ori_shape": tile["img_shape"]}


@dataclass
class ScaleJitter:
    """Zoom by a factor within 1 ± `amount`. The image is cropped or padded to keep its size."""

    layout: ClassVar[Layout]
    amount: float

    def __call__(self, sample: Sample) -> Sample:
        size, factor = _size_of(sample), np.random.uniform(1 - self.amount, 1 + self.amount)
        zoomed = _resized(self.layout, sample, np.maximum(size * factor, 1).round().astype(int))
        patch = _random_patch(zoomed, np.zeros(2, int), size)
        return _unless_emptied(self.layout, _assembled(self.layout, sample, size, [patch]), sample)


@dataclass
class Mosaic:
    """Divide the image at a random point, and fill the four parts from it and three others.

    The image and its objects keep their sizes. It belongs in a `MultiImageMixDataset`.
    """

    layout: ClassVar[Layout]
    prob: float = 1.0

    def get_indexes(self, dataset: Any) -> list[int]:
        """The chance is drawn here, so that no image is loaded in vain."""
        return np.random.randint(len(dataset), size=3 * (np.random.rand() < self.prob)).tolist()

    def __call__(self, sample: Sample) -> Sample:
        if not sample["mix_results"]:
            return sample
        width, height = size = _size_of(sample)
        x, y = (size * np.random.uniform(0.25, 0.75, 2)).astype(int)
        parts = np.array([[0, 0, x, y], [x, 0, width, y], [0, y, x, height], [x, y, width, height]])
        sources = (sample, *sample["mix_results"])
        patches = [
            _random_patch(source, part[:2], part[2:] - part[:2])
            for source, part in zip(sources, np.random.permutation(parts), strict=True)
        ]
        return _unless_emptied(self.layout, _assembled(self.layout, sample, size, patches), sample)


@dataclass
class ColorJitter:
    """Multiply brightness, contrast and saturation by 1 ± `strength`, and turn the hue a little."""

    strength: float

    def __call__(self, sample: Sample) -> Sample:
        pixels, strength = sample["img"], self.strength
        jitter = transforms.ColorJitter(strength, strength, strength, strength * _HUE_PER_STRENGTH)
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        return sample | {"img": np.array(jitter(image), pixels.dtype)}


@dataclass(frozen=True)
class _Patch:
    """A rectangle of a sample, and its place in a new image. Each array is (x, y), in pixels."""

    source: Sample
    corner: np.ndarray
    size: np.ndarray
    target: np.ndarray

    def paste(self, pixels: np.ndarray, canvas: np.ndarray) -> None:
        """The first two axes of both arrays are rows and columns."""
        canvas[self._slices(self.target)] = pixels[self._slices(self.corner)]

    def _slices(self, corner: np.ndarray) -> tuple[slice, ...]:
        return tuple(map(slice, corner[::-1], (corner + self.size)[::-1]))

    def boxes(self, whole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The boxes that are visible enough, in the new image, and their indices in the source."""
        cut = (whole - np.tile(self.corner, 2)).clip(0, np.tile(self.size, 2))
        # A box that is larger than the patch is measured against the most that could be seen.
        possible = np.minimum(whole[:, 2:] - whole[:, :2], self.size).prod(axis=1)
        visible = (cut[:, 2:] - cut[:, :2]).prod(axis=1)
        kept = np.flatnonzero((visible > 0) & (visible >= _LEAST_VISIBLE * possible))
        return (cut[kept] + np.tile(self.target, 2)).astype(whole.dtype), kept


def _size_of(sample: Sample) -> np.ndarray:
    return np.array(sample["img"].shape[1::-1])


def _random_patch(source: Sample, corner: np.ndarray, room: np.ndarray) -> _Patch:
    """As much of the source as fits into that room of the new image."""
    size = np.minimum(_size_of(source), room)
    start, offset = (np.random.randint(whole - size + 1) for whole in (_size_of(source), room))
    return _Patch(source, start, size, corner + offset)


def _assembled(
    layout: Layout, sample: Sample, size: np.ndarray, patches: Sequence[_Patch]
) -> Sample:
    """A sample like `sample`, whose image of that size and whose objects come from the patches."""
    new, shape = dict(sample), tuple(map(int, size[::-1]))
    for key, fill in (("img", _GREY), *((key, _NO_CLASS) for key in layout.maps(sample))):
        new[key] = np.full(shape + sample[key].shape[2:], fill, sample[key].dtype)
        for patch in patches:
            patch.paste(patch.source[key], new[key])
    for objects in layout.objects(sample):
        cut = (patch.boxes(layout.corners(patch.source[objects.boxes])) for patch in patches)
        corners, kept = zip(*cut, strict=True)
        new[objects.boxes] = layout.boxes_like(sample[objects.boxes], np.concatenate(corners))
        chosen = list(zip(patches, kept, strict=True))
        for key in objects.arrays:
            new[key] = np.concatenate([one.source[key][rows] for one, rows in chosen])
        if masks := objects.masks:
            planes = [_pasted_masks(one, one.source[masks][rows], shape) for one, rows in chosen]
            new[masks] = layout.bitmap_masks(np.concatenate(planes), *shape)
    return new | dict.fromkeys({"img_shape", "pad_shape"} & new.keys(), layout.shape(new["img"]))


def _pasted_masks(patch: _Patch, masks: Any, shape: tuple[int, ...]) -> np.ndarray:
    bitmaps = masks.to_ndarray()
    canvas = np.zeros((len(bitmaps), *shape), np.uint8)
    patch.paste(np.moveaxis(bitmaps, 0, -1), np.moveaxis(canvas, 0, -1))
    return canvas


def _resized(layout: Layout, sample: Sample, size: np.ndarray) -> Sample:
    (width, height), factors = map(int, size), np.tile(size / _size_of(sample), 2)
    new = sample | {"img": mmcv.imresize(sample["img"], (width, height))}
    for objects in layout.objects(sample):
        corners = layout.corners(sample[objects.boxes]) * factors.astype(np.float32)
        new[objects.boxes] = layout.boxes_like(sample[objects.boxes], corners)
        if objects.masks:
            new[objects.masks] = sample[objects.masks].resize((height, width))
    for key in layout.maps(sample):
        new[key] = mmcv.imresize(sample[key], (width, height), interpolation="nearest")
    return new


def _unless_emptied(layout: Layout, new: Sample, old: Sample) -> Sample:
    """Some heads cannot learn from an image without boxes, so augmentation never makes one."""
    return new if len(layout.targets(new)) or not len(layout.targets(old)) else old
