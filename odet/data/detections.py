"""One picture's detections, from any of the forms in which MMDetection's models give them."""

from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np

from odet.findings import OdetError


@dataclass(frozen=True)
class Detections:
    """A row for each, best first."""

    boxes: np.ndarray
    """Left, top, right, bottom, in the pixels of the picture as it is shown."""
    scores: np.ndarray
    labels: np.ndarray
    masks: list[Any] | None = None

    @classmethod
    def of(cls, result: Any) -> Self:
        if isinstance(result, dict):  # A panoptic model's, which may have instances too.
            result = tuple(result.get("ins_results", ())) or None
        by_class, masks = result[:2] if isinstance(result, tuple) else (result, None)
        by_class = [by_class] if isinstance(by_class, np.ndarray) else by_class  # Proposals.
        if not (isinstance(by_class, list) and all(np.ndim(rows) == 2 for rows in by_class)):
            raise OdetError(
                "Its results are not boxes by class, as those of MMDetection's detectors are.",
                code="bad-detections",
                where="model",
                remedy="`odet test --out` saves results of any form.",
            )
        rows = np.concatenate([np.zeros((0, 5), np.float32), *by_class])
        labels = np.repeat(np.arange(len(by_class)), [len(one) for one in by_class])
        masks = masks[0] if isinstance(masks, tuple) else masks  # Beside their own scores.
        found = cls(rows[:, :4], rows[:, 4], labels, None if masks is None else [*chain(*masks)])
        return found.chosen(np.argsort(-found.scores, kind="stable"))

    def __len__(self) -> int:
        return len(self.scores)

    def chosen(self, rows: np.ndarray) -> Self:
        masks = None if self.masks is None else [self.masks[row] for row in rows]
        return type(self)(self.boxes[rows], self.scores[rows], self.labels[rows], masks)

    def above(self, threshold: float) -> Self:
        """With a score of `threshold` or more."""
        return self.chosen(np.flatnonzero(self.scores.astype(float) >= threshold))
