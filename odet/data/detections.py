"""One image's detections, and how they match the ground truth."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np

from odet.diagnostics.findings import OdetError

LEAST_OVERLAP = 0.5
RECALLS = np.linspace(0, 1, 101)
NOTHING = -1
"""The partner of an unmatched detection, and the label of the background."""
_IGNORED = -2
_OF_INSTANCES = ("bboxes", "scores", "labels")
WEAK_BOX = np.array([[0, 0, 8, 8, 1e-3]], np.float32)
"""Corners and a score, for a class of which a rehearsal's model has detected nothing."""


def square_mask(box: np.ndarray, height: int, width: int) -> dict[str, Any]:
    """The box as a run-length mask."""
    from pycocotools import mask as mask_codec  # It is slow to import.

    left, top, right, bottom = box.tolist()
    outline = [left, top, right, top, right, bottom, left, bottom]
    return mask_codec.frPyObjects([outline], height, width)[0]


@dataclass(frozen=True)
class Detections:
    """The detections of one image, a row each, with the highest score first."""

    boxes: np.ndarray
    """Left, top, right, bottom, in the pixels of the image as it is shown."""
    scores: np.ndarray
    labels: np.ndarray
    masks: list[Any] | None = None

    @classmethod
    def of(cls, result: Any) -> Self:
        """From the framework's result for one image."""
        if (instances := _predicted_instances(result)) is not None:
            return cls._of_instances(instances)
        if isinstance(result, dict):  # A panoptic result, which may have instances too.
            result = tuple(result.get("ins_results", ())) or None
        by_class, masks = result[:2] if isinstance(result, tuple) else (result, None)
        by_class = [by_class] if isinstance(by_class, np.ndarray) else by_class  # Proposals.
        if not (isinstance(by_class, list) and all(np.ndim(rows) == 2 for rows in by_class)):
            raise OdetError(
                "Its results are not boxes by class, as those of MMDetection's detectors are.",
                code="bad-detections/other-form",
                where="model",
                remedy="`odet test --out` saves results of any form.",
            )
        rows = np.concatenate([np.zeros((0, 5), np.float32), *by_class])
        labels = np.repeat(np.arange(len(by_class)), [len(one) for one in by_class])
        masks = masks[0] if isinstance(masks, tuple) else masks  # Some have mask scores too.
        found = cls(rows[:, :4], rows[:, 4], labels, None if masks is None else [*chain(*masks)])
        return found.chosen(np.argsort(-found.scores, kind="stable"))

    @classmethod
    def _of_instances(cls, instances: Any) -> Self:
        boxes, scores, labels = (_as_array(instances[name]) for name in _OF_INSTANCES)
        masks = list(_as_array(instances["masks"])) if "masks" in instances else None
        return cls(boxes, scores, labels, masks).chosen(np.argsort(-scores, kind="stable"))

    def __len__(self) -> int:
        return len(self.scores)

    def chosen(self, rows: np.ndarray) -> Self:
        masks = None if self.masks is None else [self.masks[row] for row in rows]
        return type(self)(self.boxes[rows], self.scores[rows], self.labels[rows], masks)

    def above(self, threshold: float) -> Self:
        """The detections with a score of `threshold` or more."""
        return self.chosen(np.flatnonzero(self.scores.astype(float) >= threshold))


def _predicted_instances(result: Any) -> Any:
    """Of a data sample of MMDetection 3, or of the dictionary that it is kept as."""
    instances = result.get("pred_instances") if hasattr(result, "get") else None
    if instances is None or not all(name in instances for name in _OF_INSTANCES):
        return None
    return instances if np.shape(instances["bboxes"])[1:] == (4,) else None


def _as_array(values: Any) -> Any:
    if not hasattr(values, "detach"):
        return values
    return (values.float() if values.is_floating_point() else values).detach().cpu().numpy()


@dataclass(frozen=True)
class GroundTruth:
    boxes: np.ndarray
    labels: np.ndarray
    crowds: np.ndarray
    """Regions in which a detection of their class counts as neither right nor wrong."""
    crowd_labels: np.ndarray


def overlaps(boxes: np.ndarray, others: np.ndarray, *, of_first: bool = False) -> np.ndarray:
    """The IoU of each pair. With `of_first`, the intersection over the first box's area."""
    one, other = boxes.astype(float)[:, None], others.astype(float)[None]
    sides = np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])
    shared = sides.clip(0).prod(-1)
    own, theirs = ((box[..., 2:] - box[..., :2]).prod(-1) for box in (one, other))
    return shared / np.maximum(own if of_first else own + theirs - shared, 1e-12)


@dataclass(frozen=True)
class Matched:
    """One image's detections, each paired with a ground-truth box or with none."""

    found: Detections
    truth: GroundTruth
    partners: np.ndarray
    """For each detection, the row of its ground-truth box."""

    @classmethod
    def of(cls, found: Detections, truth: GroundTruth) -> Self:
        """As COCO does it: by score, each detection takes the best free box of its class."""
        ious = overlaps(found.boxes, truth.boxes) * (found.labels[:, None] == truth.labels)
        partners = np.full(len(found), NOTHING)
        for row in np.flatnonzero((ious >= LEAST_OVERLAP).any(1)):
            if ious[row, nearest := ious[row].argmax()] >= LEAST_OVERLAP:
                partners[row], ious[:, nearest] = nearest, 0
        inside = overlaps(found.boxes, truth.crowds, of_first=True) >= LEAST_OVERLAP
        in_crowd = (inside & (found.labels[:, None] == truth.crowd_labels)).any(1)
        partners[in_crowd & (partners == NOTHING)] = _IGNORED
        return cls(found, truth, partners)

    def outcomes(self, threshold: float) -> Iterator[tuple[int, int]]:
        """Pairs of true and predicted label. Unmatched boxes may pair across classes."""
        found = self.found.above(threshold)
        partners = self.partners[: len(found)]
        yield from ((label, label) for label in found.labels[partners >= 0].tolist())
        spare = np.flatnonzero(partners == NOTHING)
        missed = np.setdiff1d(np.arange(len(self.truth.labels)), partners)
        predicted, true = found.labels[spare].tolist(), self.truth.labels[missed].tolist()
        ious = overlaps(found.boxes[spare], self.truth.boxes[missed])
        while ious.size and ious.max() >= LEAST_OVERLAP:
            row, column = divmod(int(ious.argmax()), len(true))
            yield true[column], predicted[row]
            true[column] = predicted[row] = NOTHING
            ious[row] = ious[:, column] = 0
        yield from ((label, NOTHING) for label in true if label != NOTHING)
        yield from ((NOTHING, label) for label in predicted if label != NOTHING)


def confusions(images: Sequence[Matched], threshold: float) -> Counter[tuple[int, int]]:
    return Counter(pair for image in images for pair in image.outcomes(threshold))


class Ranking:
    """All images' detections, best first, without those in crowds."""

    def __init__(self, images: Sequence[Matched]) -> None:
        scores = np.concatenate([image.found.scores for image in images]).astype(float)
        labels = np.concatenate([image.found.labels for image in images])
        partners = np.concatenate([image.partners for image in images])
        order = np.argsort(-scores, kind="stable")
        order = order[partners[order] != _IGNORED]
        self._scores, self._labels, self._hits = scores[order], labels[order], partners[order] >= 0
        self.boxes = Counter(label for one in images for label in one.truth.labels.tolist())

    def best_threshold(self) -> float | None:
        """The score threshold with the best F1, or None if no detection is right."""
        if not self._hits.any():
            return None
        f1 = 2 * self._hits.cumsum() / (np.arange(1, len(self._hits) + 1) + self.boxes.total())
        following = np.append(self._scores[1:], 0)
        last = int(np.where(self._scores > following, f1, -1).argmax())  # Ties go together.
        middle = (self._scores[last] + following[last]) / 2
        rounded = (round(middle, digits) for digits in range(2, 17))
        return next((t for t in rounded if following[last] < t <= self._scores[last]), middle)

    def precisions(self, label: int) -> np.ndarray:
        """The best precision at each of `RECALLS` or above. Their mean is COCO's AP50."""
        hits = self._hits[self._labels == label].cumsum()
        precisions = np.maximum.accumulate((hits / np.arange(1, len(hits) + 1))[::-1])[::-1]
        reached = np.searchsorted(hits / (self.boxes[label] or math.inf), RECALLS)
        return np.append(precisions, 0)[reached]
