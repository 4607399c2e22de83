"""Pair detections with the truth, and count the outcomes. A pair overlaps by half or more."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from odet.data.detections import Detections

LEAST_OVERLAP = 0.5
RECALLS = np.linspace(0, 1, 101)
NOTHING = -1
"""In place of a box, or of its label."""
_IGNORED = -2


@dataclass(frozen=True)
class Truth:
    boxes: np.ndarray
    labels: np.ndarray
    crowds: np.ndarray
    """Boxes in which a detection of their class counts neither way."""
    crowd_labels: np.ndarray


def overlaps(boxes: np.ndarray, others: np.ndarray, *, of_first: bool = False) -> np.ndarray:
    """Intersection over union of each pair; or, `of_first`, over the first one's area."""
    one, other = boxes.astype(float)[:, None], others.astype(float)[None]
    sides = np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])
    shared = sides.clip(0).prod(-1)
    own, theirs = ((box[..., 2:] - box[..., :2]).prod(-1) for box in (one, other))
    return shared / np.maximum(own if of_first else own + theirs - shared, 1e-12)


@dataclass(frozen=True)
class Matched:
    """One picture."""

    found: Detections
    truth: Truth
    partners: np.ndarray
    """For each detection, the row of its true box."""

    @classmethod
    def of(cls, found: Detections, truth: Truth) -> Self:
        """As COCO does it: each detection, best first, takes the nearest free box of its class."""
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
        """A true and a predicted label for each box. Those left over pair across classes."""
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


def confusions(pictures: Sequence[Matched], threshold: float) -> Counter[tuple[int, int]]:
    return Counter(pair for picture in pictures for pair in picture.outcomes(threshold))


class Ranking:
    """All pictures' detections, best first, without those in crowds."""

    def __init__(self, pictures: Sequence[Matched]) -> None:
        scores = np.concatenate([picture.found.scores for picture in pictures]).astype(float)
        labels = np.concatenate([picture.found.labels for picture in pictures])
        partners = np.concatenate([picture.partners for picture in pictures])
        order = np.argsort(-scores, kind="stable")
        order = order[partners[order] != _IGNORED]
        self._scores, self._labels, self._hits = scores[order], labels[order], partners[order] >= 0
        self.boxes = Counter(label for one in pictures for label in one.truth.labels.tolist())

    def best_threshold(self) -> float | None:
        """For F1 over all boxes, halfway to the next score. None if no detection is right."""
        if not self._hits.any():
            return None
        f1 = 2 * self._hits.cumsum() / (np.arange(1, len(self._hits) + 1) + self.boxes.total())
        following = np.append(self._scores[1:], 0)
        last = int(np.where(self._scores > following, f1, -1).argmax())  # Ties go together.
        middle = (self._scores[last] + following[last]) / 2
        rounded = (round(middle, digits) for digits in range(2, 17))
        return next((t for t in rounded if following[last] < t <= self._scores[last]), middle)

    def precisions(self, label: int) -> np.ndarray:
        """The best that can be had with each of `RECALLS` or more. Their mean is COCO's AP50."""
        hits = self._hits[self._labels == label].cumsum()
        precisions = np.maximum.accumulate((hits / np.arange(1, len(hits) + 1))[::-1])[::-1]
        reached = np.searchsorted(hits / (self.boxes[label] or math.inf), RECALLS)
        return np.append(precisions, 0)[reached]
