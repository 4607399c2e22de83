"""Non-maximum suppression: hard, soft, and into groups."""

import numpy as np
import torch
import torchvision
from torch import Tensor

from odet.compat.ops.common import precise
from odet.compat.ops.overlaps import Overlaps

_LINEAR, _GAUSSIAN = 1, 2
_TINY = 1e-30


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

    def decay(ious: np.ndarray) -> np.ndarray:
        if method == _GAUSSIAN:
            factors = np.exp(-(ious**2) / sigma)
        else:
            factors = (1 - ious) * (method == _LINEAR)
        return np.maximum(factors, _TINY)  # 0 would turn the -inf of a finished box into NaN.

    least = _TINY if method == _GAUSSIAN else iou_threshold
    overlaps = Overlaps(_corners(boxes, offset).numpy(), least, decay)
    waiting = precise(scores.detach()).numpy()[overlaps.order]
    picks: dict[int, float] = {}
    for _ in range(len(waiting)):
        score = waiting.item(best := int(waiting.argmax()))
        if picks and score < min_score:  # The first is kept whatever its score.
            break
        picks[best], waiting[best] = score, -np.inf
        others, factors = overlaps.take(best)
        if len(others):
            waiting[others] *= factors
    kept = torch.from_numpy(overlaps.order[list(picks)])
    detections[: len(kept), :4] = boxes[kept]
    detections[: len(kept), 4] = torch.from_numpy(np.array(list(picks.values())))
    return kept


def nms_match(detections: Tensor, *, iou_threshold: float) -> list[list[int]]:
    """Each box that NMS keeps, followed by those that it suppresses. Best first throughout."""
    overlaps = Overlaps(precise(detections[:, :4]).numpy(), iou_threshold)
    ranking = detections[:, 4].argsort(descending=True, stable=True).numpy()
    ranks = ranking.argsort()[overlaps.order]
    is_free = np.ones(len(ranks), bool)
    groups = []
    for place in ranks.argsort():
        if is_free[place]:
            others, _ = overlaps.take(place)
            members = np.append(place, others[is_free[others]])
            is_free[members] = False
            groups.append(ranking[np.sort(ranks[members])].tolist())
    return groups


def _corners(boxes: Tensor, offset: int) -> Tensor:
    """An offset of 1 counts the far edge as part of the box."""
    return precise(boxes.detach()) + boxes.new_tensor([0, 0, offset, offset])
