"""The training transforms that a recipe adds, under the names `odet.RandomTile` and so on.

MMDetection's own cannot be added to just any pipeline: its mosaic and affine transform refuse
masks and change the image's size, and its colour transforms swap channels or need 8-bit pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mmcv
import numpy as np
from mmcv.utils import Registry
from mmdet.core import BitmapMasks, PolygonMasks
from mmdet.datasets import PIPELINES
from PIL import Image
from torchvision import transforms

Sample = dict[str, Any]

_TRANSFORMS = Registry("pipeline", parent=PIPELINES, scope="odet")

_LEAST_VISIBLE = 0.3
"""An object that is cut off keeps its box if this share of it is left."""
_GREY = 114
_NO_CLASS = 255  # In a segmentation map.
_HUE_PER_STRENGTH = 0.05


@_TRANSFORMS.register_module()
@dataclass
class RandomTile:
    """Cut a square of `size` pixels out of the image, or less if the image is smaller."""

    size: int
    allow_empty: bool = False
    """Whether the tile may lie anywhere. Otherwise it holds one of the boxes, if there are any."""

    def __call__(self, sample: Sample) -> Sample:
        whole, boxes = _size_of(sample), sample["gt_bboxes"]
        size = np.minimum(whole, self.size)
        first, last = np.zeros(2, int), whole - size
        if len(boxes) and not self.allow_empty:
            box = boxes[np.random.randint(len(boxes))]
            # Between these, the tile covers the box, or a larger box covers the tile.
            limits = np.sort([box[:2], box[2:] - size], axis=0).round().astype(int)
            first, last = limits.clip(first, last)
        corner = np.random.randint(first, last + 1)
        tile = _assembled(sample, size, [_Patch(sample, corner, size, np.zeros(2, int))])
        return tile | {"ori_shape": tile["img_shape"]}


@_TRANSFORMS.register_module()
@dataclass
class ScaleJitter:
    """Zoom by a factor within 1 ± `amount`. The image is cropped or padded to keep its size."""

    amount: float

    def __call__(self, sample: Sample) -> Sample:
        size, factor = _size_of(sample), np.random.uniform(1 - self.amount, 1 + self.amount)
        zoomed = _resized(sample, np.maximum(size * factor, 1).round().astype(int))
        patch = _random_patch(zoomed, np.zeros(2, int), size)
        return _unless_emptied(_assembled(sample, size, [patch]), sample)


@_TRANSFORMS.register_module()
@dataclass
class Mosaic:
    """Divide the image at a random point, and fill the four parts from it and three others.

    The image and its objects keep their sizes. It belongs in a `MultiImageMixDataset`.
    """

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
        return _unless_emptied(_assembled(sample, size, patches), sample)


@_TRANSFORMS.register_module()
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

    def boxes(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """The boxes that are visible enough, in the new image, and their indices in the source."""
        whole = self.source[key]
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


def _assembled(sample: Sample, size: np.ndarray, patches: Sequence[_Patch]) -> Sample:
    """A sample like `sample`, whose image of that size and whose objects come from the patches."""
    new, shape = dict(sample), tuple(map(int, size[::-1]))
    for key, fill in (("img", _GREY), *((key, _NO_CLASS) for key in sample["seg_fields"])):
        new[key] = np.full(shape + sample[key].shape[2:], fill, sample[key].dtype)
        for patch in patches:
            patch.paste(patch.source[key], new[key])
    for key in sample["bbox_fields"]:
        boxes, kept = zip(*(patch.boxes(key) for patch in patches), strict=True)
        new[key], chosen = np.concatenate(boxes), list(zip(patches, kept, strict=True))
        if (labels := key.replace("bboxes", "labels")) != key and labels in sample:
            new[labels] = np.concatenate([one.source[labels][rows] for one, rows in chosen])
        if (masks := key.replace("bboxes", "masks")) in sample["mask_fields"]:
            planes = [_pasted_masks(one, one.source[masks][rows], shape) for one, rows in chosen]
            new[masks] = BitmapMasks(np.concatenate(planes), *shape)
    return new | dict.fromkeys({"img_shape", "pad_shape"} & new.keys(), new["img"].shape)


def _pasted_masks(patch: _Patch, masks: Any, shape: tuple[int, ...]) -> np.ndarray:
    bitmaps = (masks.to_bitmap() if isinstance(masks, PolygonMasks) else masks).masks
    canvas = np.zeros((len(bitmaps), *shape), np.uint8)
    patch.paste(np.moveaxis(bitmaps, 0, -1), np.moveaxis(canvas, 0, -1))
    return canvas


def _resized(sample: Sample, size: np.ndarray) -> Sample:
    (width, height), factors = map(int, size), np.tile(size / _size_of(sample), 2)
    return {
        **sample,
        "img": mmcv.imresize(sample["img"], (width, height)),
        **{key: sample[key] * factors.astype(np.float32) for key in sample["bbox_fields"]},
        **{key: sample[key].resize((height, width)) for key in sample["mask_fields"]},
        **{
            key: mmcv.imresize(sample[key], (width, height), interpolation="nearest")
            for key in sample["seg_fields"]
        },
    }


def _unless_emptied(new: Sample, old: Sample) -> Sample:
    """Some heads cannot learn from an image without boxes, so augmentation never makes one."""
    return new if len(new["gt_bboxes"]) or not len(old["gt_bboxes"]) else old
