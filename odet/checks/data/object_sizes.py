"""Check that the model can find the objects at all: after resizing, and within its limit."""

from collections.abc import Iterator

import numpy as np

from odet.checks.context import Context
from odet.checks.data.split import CheckedSplit
from odet.config import splits
from odet.config.extras import extras_of
from odet.config.sections import Section
from odet.diagnostics.findings import Finding
from odet.diagnostics.registry import Code, register_check

_FEW_PIXELS = 8  # The stride of most detectors' finest feature map.
_COMFORTABLE_PIXELS = 16
_SHRUNK = 0.75
_NEARLY_ALL = 0.9


@register_check(
    stage="data",
    codes={
        "tiny-after-resize": Code(
            f"Resizing leaves most boxes under {_FEW_PIXELS} pixels wide, too small to be found.",
            example="Objects of 30 pixels in photos of 6000, for a model that sees 640.",
            fix="Set a recipe's `tile_size`, or have the model see larger images.",
        )
    },
)
def check_boxes_survive_resizing(context: Context) -> Iterator[Finding]:
    """It goes by evaluation's resize, since training's may be random and follow a crop."""
    root = context.config
    steps = splits.transforms(root, "val")
    resize = next((step for step in steps if splits.sizes_of(step)), None)
    if resize is None:
        return
    for split in _splits(context, "val"):
        sides, seen = split.boxes[:, 2:], _seen_sizes(root, split)[split.image_index]
        is_known = split.is_checkable & ~split.is_empty
        if not is_known.any():
            continue
        before = np.sqrt(sides[is_known].prod(axis=1))
        after = before * _scale_factors(resize, steps, seen[is_known])
        then, now = np.median(before), np.median(after)
        if now < min(_FEW_PIXELS, _SHRUNK * then):
            factor = min(_COMFORTABLE_PIXELS, then) / now
            tile = round(np.median(seen.max(axis=1)) / factor / splits.STRIDE) * splits.STRIDE
            yield Finding(
                "tiny-after-resize",
                "warning",
                resize.key_of(splits.size_setting(resize)),
                f"Resizing leaves {np.mean(after < _FEW_PIXELS):.0%} of the boxes in {split.name} "
                f"under {_FEW_PIXELS} pixels wide. The median box shrinks from {then:.0f} pixels "
                f"to {now:.1f}.",
                f"Train on tiles, with `tile_size: {max(tile, splits.STRIDE)}` in a recipe. "
                f"Or have the model see images {factor:.1f} times as wide.",
            )


def _scale_factors(resize: Section, steps: list[Section], sizes: np.ndarray) -> np.ndarray:
    """By how much an image of each size is scaled, at the largest of the step's scales."""
    numbers = splits.sizes_of(resize)
    scale = max(zip(numbers[::2], numbers[1::2], strict=False), key=np.prod, default=numbers * 2)
    ratios = np.sort(scale) / np.sort(sizes, axis=1)
    is_stretched = any(step.get("keep_ratio") is False for step in steps)
    return np.sqrt(ratios.prod(axis=1)) if is_stretched else ratios.min(axis=1)


@register_check(
    stage="data",
    codes={
        "imperfect-score/detection-limit": Code(
            "Validation images have more boxes than the model may detect, which caps its recall.",
            example="`max_per_img=100` on images of 300 objects.",
            fix="Raise `max_per_img` in `test_cfg`. With `tile_size`, it counts for each tile.",
        )
    },
)
def check_detection_limit(context: Context) -> Iterator[Finding]:
    root = context.config
    counts = np.concatenate([[], *(_boxes_seen(root, one) for one in _splits(context, "val"))])
    unit = "tile" if extras_of(root).tile_size else "image"
    for owner in (root, *root.sections("model")) if counts.any() else ():
        for section in owner.walk("test_cfg"):
            most = section.number("max_per_img")
            if most > 0 and (share := counts.clip(max=most).sum() / counts.sum()) < _NEARLY_ALL:
                yield Finding(
                    "imperfect-score/detection-limit",
                    "warning",
                    section.key_of("max_per_img"),
                    f"With {most} detections per {unit}, {share:.0%} of the boxes can be found.",
                    f"Raise it: a validation {unit} has {counts.max():.0f}.",
                )


def _boxes_seen(root: Section, split: CheckedSplit) -> np.ndarray:
    """How many boxes the model meets at once in each image, if they are spread evenly."""
    counts = np.bincount(split.image_index[split.has_used_class], minlength=len(split.images))
    seen, whole = (np.maximum(one, 1) for one in (_seen_sizes(root, split), split.image_sizes))
    return counts * (seen / whole).prod(axis=1)


def _seen_sizes(root: Section, split: CheckedSplit) -> np.ndarray:
    """The width and height of what is resized for the model: each image, or a tile of it."""
    return np.minimum(split.image_sizes, extras_of(root).tile_size or np.inf)


def _splits(context: Context, role: str) -> list[CheckedSplit]:
    return [split for split in context.data.splits if split.has_config and split.role == role]
