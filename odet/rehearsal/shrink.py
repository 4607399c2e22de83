"""Make a rehearsal's pictures small, its batches few and its loaders light."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from odet.config.sections import Section
from odet.config.splits import transforms
from odet.debug.effects import apply_flags, model_settings, set_debug_defaults, smaller_batch_size
from odet.flags import flags_on

SCORE_THRESHOLDS = ("score_thr", "conf_thr", "filter_thr")

_STRIDE, _LARGEST_STRIDE = 32, 128
_SMALLEST_SIDE = 64
_LEAST_SHARE = 0.25
_SIZES = ("img_scale", "crop_size", "size")
# How small an object may be, in pixels (1) or square pixels (2).
_OBJECT_LIMITS = {"min_gt_bbox_wh": 1, "min_bbox_size": 1, "min_gt_mask_area": 2}


@dataclass(frozen=True)
class Scale:
    """How far one try shrinks."""

    long_side: int | None
    """Of the largest training picture. None leaves sizes as they are written."""
    has_few_boxes: bool = True
    batch_size: int = 2

    def __str__(self) -> str:
        size = f"up to {self.long_side} pixels" if self.long_side else "full size"
        counts = f", all boxes and regions, and up to {self.batch_size} pictures a step"
        return f"pictures of {size}{'' if self.has_few_boxes else counts}"


def shrink(root: Section, scale: Scale, device: torch.device, users_flags: list[str]) -> None:
    set_debug_defaults(debug=True, on_gpu=device.type == "cuda")
    # Hooks must meet evaluations when the real run has them.
    held_back = {"FREQUENT_EVAL", "SMALLER_BATCH_SIZE"}
    if not scale.has_few_boxes:
        held_back.add("LESS_BBOXES")
    apply_flags(root, but=held_back.difference(users_flags))
    if "SMALLER_BATCH_SIZE" in flags_on():
        smaller_batch_size(root, scale.batch_size)
    shrink_pictures(root, scale.long_side)
    _use_one_worker(root)
    keep_weak_detections(root)


def shrink_pictures(root: Section, long_side: int | None) -> None:
    """Scale every size in the pipelines by one factor."""
    steps = transforms(root, "train")
    # The last resize counts. An earlier one may have a bound that no picture reaches.
    sides = next(filter(None, (_numbers(step.get("img_scale")) for step in reversed(steps))), [])
    # A model with one number for its input size, like SSD, has layers that fit no other.
    is_fixed = any(isinstance(part.get("input_size"), int) for part in root.walk("model"))
    if is_fixed or long_side is None or max(sides, default=0) <= long_side:
        return
    # Some necks and backbones need sides that can be halved as often as the real ones.
    unit = math.gcd(int(max(sides)), _LARGEST_STRIDE)
    factor = (long_side // unit * unit or long_side) / max(sides)
    for split in ("train", "val"):
        _shrink_pipeline(transforms(root, split), factor)
    for part in root.sections("model"):  # Detectors that resize their own batches, like YOLOX.
        if size := part.get("input_size"):
            part.set("input_size", _scaled(size, factor))
        if multiples := part.get("random_size_range"):
            part.set("random_size_range", _scaled(multiples, factor, unit=1, smallest=2))


def _shrink_pipeline(steps: list[Section], factor: float) -> None:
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
            step.set("border", _scaled(step.get("border"), factor, _STRIDE // 2, smallest=0))


def _numbers(size: Any) -> list[float]:
    """The numbers in a size or a list of sizes."""
    if not isinstance(size, list | tuple):
        return []
    return [
        number
        for item in size
        for number in ([item] if isinstance(item, int | float) else _numbers(item))
    ]


def _scaled(size: Any, factor: float, unit: int = _STRIDE, smallest: int = _SMALLEST_SIDE) -> Any:
    if isinstance(size, list | tuple):
        return type(size)(_scaled(item, factor, unit, smallest) for item in size)
    scaled = min(max(round(abs(size) * factor / unit) * unit, smallest), abs(size))
    return scaled if size >= 0 else -scaled


def _use_one_worker(root: Section) -> None:
    """One worker shows what goes wrong in workers; more only cost time."""
    for data in root.sections("data"):
        loaders = [data, *data.sections("train_dataloader"), *data.sections("val_dataloader")]
        for section in loaders:
            section.cap("workers_per_gpu", 1)


def keep_weak_detections(root: Section) -> None:
    """An untrained model's scores are low, and what follows the threshold must run too."""
    for section in model_settings(root, "test_cfg"):
        for name in SCORE_THRESHOLDS:
            if section.get(name):
                section.set(name, 0.0)
