"""Make a rehearsal's pictures small, and its loaders light."""

from typing import Any

from odet.config.sections import Section
from odet.config.splits import transforms
from odet.debug.effects import model_settings

SCORE_THRESHOLDS = ("score_thr", "conf_thr", "filter_thr")

_LONG_SIDE = 160
_STRIDE = 32
_SMALLEST_SIDE = 64
_SIZES = ("img_scale", "crop_size", "size")
# How small an object may be, in pixels (1) or square pixels (2).
_OBJECT_LIMITS = {"min_gt_bbox_wh": 1, "min_bbox_size": 1, "min_gt_mask_area": 2}


def shrink_pictures(root: Section, long_side: int = _LONG_SIDE) -> None:
    """Scale every size in the pipelines by one factor."""
    sides = [side for step in transforms(root, "train") for side in _numbers(step.get("img_scale"))]
    # A model with one number for its input size, like SSD, has layers that fit no other.
    is_fixed = any(isinstance(part.get("input_size"), int) for part in root.walk("model"))
    if is_fixed or max(sides, default=0) <= long_side:
        return
    factor = long_side / max(sides)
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


def use_one_worker(root: Section) -> None:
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
