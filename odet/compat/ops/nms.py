"""Non-maximum suppression: hard, soft, and into groups."""

import numpy as np
import torch
import torchvision
from torch import Tensor

from odet.compat.ops.common import precise

_LINEAR, _GAUSSIAN = 1, 2


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """The indices of the boxes to keep, best first."""
    boxes = _corners(boxes, offset)
    return torchvision.ops.nms(boxes, scores.to(boxes.dtype), iou_threshold)


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    detections: Tensor,
    *,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """As `nms`. The first rows of `detections` get the kept boxes with their lowered scores."""
    row = _Row(_corners(boxes, offset), iou_threshold)
    waiting = precise(scores.detach()).numpy()[row.order]
    places: list[int] = []
    kept_scores = []
    while len(waiting) and waiting[best := waiting.argmax()] > -np.inf:
        if places and waiting[best] < min_score:  # The first is kept whatever its score.
            break
        places.append(int(best))
        kept_scores.append(waiting[best])
        waiting[best] = -np.inf
        near, overlaps = row.overlaps(places[-1])
        if method == _GAUSSIAN:
            weights = np.exp(-(overlaps**2) / sigma)
        else:
            weights = np.where(overlaps >= iou_threshold, (1 - overlaps) * (method == _LINEAR), 1)
        np.multiply(waiting[near], weights, out=waiting[near], where=waiting[near] > -np.inf)
    kept = torch.from_numpy(row.order[places])
    detections[: len(kept), :4] = boxes[kept]
    detections[: len(kept), 4] = torch.from_numpy(np.array(kept_scores))
    return kept


def nms_match(detections: Tensor, *, iou_threshold: float) -> list[list[int]]:
    """Each box that NMS keeps, followed by those that it suppresses. Best first throughout."""
    row = _Row(precise(detections[:, :4]), iou_threshold)
    ranking = detections[:, 4].argsort(descending=True, stable=True).numpy()
    ranks = ranking.argsort()[row.order]
    is_free = np.ones(len(ranks), bool)
    groups = []
    for place in ranks.argsort():
        if is_free[place]:
            near, overlaps = row.overlaps(place)
            is_member = is_free[near] & (overlaps >= iou_threshold)
            is_free[near] &= ~is_member
            groups.append(ranking[np.union1d(ranks[place], ranks[near][is_member])].tolist())
    return groups


def _corners(boxes: Tensor, offset: int) -> Tensor:
    """An offset of 1 counts the far edge as part of the box."""
    return precise(boxes.detach()) + boxes.new_tensor([0, 0, offset, offset])


class _Row:
    """Boxes from left to right, so that those which can overlap one are a slice.

    Batched NMS moves each class far along the row, which keeps the slices short.
    """

    def __init__(self, boxes: Tensor, iou_threshold: float) -> None:
        self.order = boxes[:, 0].argsort(stable=True).numpy()
        corners = np.ascontiguousarray(boxes.numpy()[self.order].T)
        self._near, self._far = corners[:2], corners[2:]
        self._areas = (self._far - self._near).prod(axis=0)
        left, right = corners[0], corners[2]
        margin = 0 if iou_threshold > 0 else np.inf  # Then boxes that do not meet count too.
        self._starts = np.maximum.accumulate(right).searchsorted(left - margin)
        self._stops = left.searchsorted(right + margin, side="right")

    def overlaps(self, place: int) -> tuple[slice, np.ndarray]:
        near, own = slice(self._starts[place], self._stops[place]), slice(place, place + 1)
        sides = np.minimum(self._far[:, near], self._far[:, own])
        sides -= np.maximum(self._near[:, near], self._near[:, own])
        np.maximum(sides, 0, out=sides)
        shared = sides[0] * sides[1]
        union = self._areas[place] + self._areas[near] - shared
        return near, np.divide(shared, union, out=shared, where=shared > 0)
