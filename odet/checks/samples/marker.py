"""See whether a transform moves the boxes with the picture, by painting one."""

from copy import deepcopy
from typing import Any

import numpy as np

from odet.checks.samples.view import View

# Left, top, right and bottom, in fractions. No flip or turn maps it onto itself.
_PLACE = np.array([0.12, 0.2, 0.42, 0.38], np.float32)
_LEAST_OVERLAP = 0.5
_LEAST_FILL = 0.9
_LEAST_SIDE = 8


def marked(sample: Any) -> Any | None:
    """A copy whose picture is black, but for its one box. None if it has no such form."""
    view = View.of(sample)
    if view.pixels is None or view.is_formatted:
        return None
    if "mix_results" in sample or (view.boxes is not None and not len(view.corners)):
        return None
    sample = deepcopy(sample)
    box = _box_in(view.pixels)
    left, top, right, bottom = box.astype(int)
    sample["img"] = np.zeros_like(view.pixels)
    sample["img"][top:bottom, left:right] = 200
    if view.boxes is not None:
        sample["gt_bboxes"] = box[None]
        sample |= {key: sample[key][:1] for key in ("gt_labels", "gt_masks") if key in sample}
    return sample


def _box_in(pixels: np.ndarray) -> np.ndarray:
    return (_PLACE * np.tile(pixels.shape[1::-1], 2)).round().astype(np.float32)


def misplacement(before: View, after: View) -> str | None:
    """How the paint and the box have parted, if they clearly have."""
    paint = None if after.pixels is None else _paint_in(after.pixels)
    box = _expected(before, after)
    if paint is None or box is None or after.pixels is None:
        return None
    # A crop may cut the paint, and leave the box to be clipped later.
    box = box.clip(0, np.tile(after.pixels.shape[1::-1], 2))
    if _overlap(box, paint) >= _LEAST_OVERLAP:
        return None
    owner = "its box is" if after.boxes is not None else "scale_factor puts it"
    return f"an object at {paint.astype(int).tolist()}, while {owner} at {box.astype(int).tolist()}"


def _expected(before: View, after: View) -> np.ndarray | None:
    if before.boxes is not None:
        return after.corners[0] if len(after.corners) == 1 else None
    # A test pipeline has no boxes. Detections are mapped back by these two facts alone.
    is_test = "ann_info" not in before.facts
    if not is_test or after.facts.get("flip") or before.pixels is None:
        return None
    old, new = (np.resize(view.facts.get("scale_factor", 1.0), 4) for view in (before, after))
    return _box_in(before.pixels) * new / old


def _paint_in(pixels: np.ndarray) -> np.ndarray | None:
    """The corners of the one bright rectangle. None after noise, a turn, a cut-out and the like."""
    grey = pixels.mean(axis=2) if pixels.ndim == 3 else pixels.astype(float)
    if not (grey.size and np.isfinite(grey).all()):
        return None
    is_bright = grey > (grey.min() + 3 * grey.max()) / 4
    rows, columns = (np.flatnonzero(is_bright.any(axis=axis)) for axis in (1, 0))
    if min(len(rows), len(columns)) < _LEAST_SIDE or is_bright.mean() > 0.5:
        return None
    corners = np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1], float)
    return corners if is_bright.sum() >= _LEAST_FILL * _area(corners) else None


def _area(box: np.ndarray) -> float:
    return float((box[2:] - box[:2]).clip(0).prod())


def _overlap(one: np.ndarray, other: np.ndarray) -> float:
    shared = _area(np.concatenate([np.maximum(one, other)[:2], np.minimum(one, other)[2:]]))
    return shared / (_area(one) + _area(other) - shared)
