"""The picture sizes of a config, and scaling them all by one factor."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from odet.config.sections import Section
from odet.config.splits import transforms

STRIDE = 32

_SMALLEST_SIDE = 64
_LEAST_SHARE = 0.25
_SIZES = ("img_scale", "crop_size", "size")
# How small an object may be, in pixels (1) or square pixels (2).
_OBJECT_LIMITS = {"min_gt_bbox_wh": 1, "min_bbox_size": 1, "min_gt_mask_area": 2}


def longest_side(root: Section) -> float | None:
    """Of the largest training picture. None if the pictures have no size that can be changed."""
    # A model with one number for its input size, like SSD, has layers that fit no other.
    if any(isinstance(part.get("input_size"), int) for part in root.walk("model")):
        return None
    # The last resize counts. An earlier one may have a bound that no picture reaches.
    scales = (_numbers(step.get("img_scale")) for step in reversed(transforms(root, "train")))
    return max(next(filter(None, scales), []), default=None)


def scale_sizes(root: Section, factor: float, splits: Iterable[str]) -> None:
    for split in splits:
        scale_pipeline(transforms(root, split), factor)
    for part in root.sections("model"):  # Detectors that resize their own batches, like YOLOX.
        if size := part.get("input_size"):
            part.set("input_size", _scaled(size, factor))
        if multiples := part.get("random_size_range"):
            part.set("random_size_range", _scaled(multiples, factor, unit=1, smallest=2))


def scale_pipeline(steps: list[Section], factor: float) -> None:
    is_resized = False
    for step in steps:
        if step.get("scale_factor") and step.get("transforms"):  # Sizes as on disk, for testing.
            share = max(factor, _LEAST_SHARE)
            step.set("scale_factor", np.multiply(step.get("scale_factor"), share).tolist())
        # Sizes before the first resize refer to the picture on disk.
        is_resized = is_resized or step.get("img_scale") is not None
        if not is_resized:
            continue
        for name in _SIZES:
            if (sides := _numbers(step.get(name))) and min(sides) > 1:  # Not fractions.
                step.set(name, _scaled(step.get(name), factor))
        for name, power in _OBJECT_LIMITS.items():
            if step.get(name):
                step.set(name, _scaled(step.get(name), factor**power, unit=1, smallest=1))
        if _numbers(step.get("border")):  # Half a mosaic's side, and negative.
            step.set("border", _scaled(step.get("border"), factor, STRIDE // 2, smallest=0))


def _numbers(size: Any) -> list[float]:
    """The numbers in a size or a list of sizes."""
    if not isinstance(size, list | tuple):
        return []
    return [
        number
        for item in size
        for number in ([item] if isinstance(item, int | float) else _numbers(item))
    ]


def _scaled(size: Any, factor: float, unit: int = STRIDE, smallest: int = _SMALLEST_SIDE) -> Any:
    if isinstance(size, list | tuple):
        return type(size)(_scaled(item, factor, unit, smallest) for item in size)
    scaled = max(round(abs(size) * factor / unit) * unit, smallest)
    scaled = min(scaled, abs(size)) if factor <= 1 else max(scaled, abs(size))
    return scaled if size >= 0 else -scaled
