"""Whether a graph detects what its model does."""

from dataclasses import dataclass

import numpy as np
import torch
from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask

from odet.data.detections import Detections

TOLERANCE = 1e-3
"""Of a score; of a corner, in longer sides of the picture; of the pixels in a mask's box."""

_MOST_UNMATCHED = 0.02  # Rounding may tip a box over a threshold, or swap two that all but tie.


@dataclass
class Parity:
    pictures: int = 0
    detections: int = 0
    unmatched: int = 0
    """Of either side's detections, those with no twin within the tolerance."""
    score_error: float = 0
    box_error: float = 0
    """In pixels."""

    @property
    def holds(self) -> bool:
        return self.unmatched <= _MOST_UNMATCHED * 2 * self.detections

    def add(self, expected: Detections, actual: Detections, shape: tuple[int, ...]) -> None:
        """`expected` has masks of the picture's `shape`, and `actual` the graph's own."""
        self.pictures += 1
        self.detections += len(expected)
        box_errors = np.abs(expected.boxes[:, None] - actual.boxes).max(-1)
        score_errors = np.abs(expected.scores[:, None] - actual.scores)
        errors = np.maximum(box_errors / max(shape[:2]), score_errors)
        errors[expected.labels[:, None] != actual.labels] = np.inf
        matched = 0
        for row in range(len(expected)) if len(actual) else ():
            twin = int(errors[row].argmin())
            if errors[row, twin] <= TOLERANCE and _have_one_mask(expected, row, actual, twin):
                matched += 1
                errors[:, twin] = np.inf
                self.score_error = max(self.score_error, float(score_errors[row, twin]))
                self.box_error = max(self.box_error, float(box_errors[row, twin]))
        self.unmatched += len(expected) + len(actual) - 2 * matched


def _have_one_mask(expected: Detections, row: int, actual: Detections, twin: int) -> bool:
    if expected.masks is None or actual.masks is None:
        return expected.masks is actual.masks
    wanted, box = expected.masks[row], torch.from_numpy(actual.boxes[twin])
    likelihoods = torch.from_numpy(actual.masks[twin])[None, None]
    pasted, place = _do_paste_mask(likelihoods, box[None], *wanted.shape)
    differing = ((pasted[0] >= 0.5).numpy() != wanted[place]).sum()
    return differing <= max(TOLERANCE * pasted.numel(), 2)
