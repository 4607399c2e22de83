"""The few parts of `panopticapi` that MMDetection needs. That package is not on PyPI."""

import sys
from collections import defaultdict
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from statistics import fmean
from typing import Any, Self

import numpy as np

_BYTES = np.array([1, 256, 256**2], np.int32)  # A segment's id is its colour, red lowest.
_METRICS = ("pq", "sq", "rq")


def segment_ids(colours: np.ndarray) -> np.ndarray:
    return colours @ _BYTES


def segment_colours(ids: np.ndarray) -> np.ndarray:
    return (ids[..., None] // _BYTES % 256).astype(np.uint8)


@dataclass
class _Tally:
    """The counts of one category's segments. MMDetection fills them in under these names."""

    iou: float = 0.0
    tp: int = 0
    fp: int = 0
    fn: int = 0

    @property
    def weight(self) -> float:
        return self.tp + (self.fp + self.fn) / 2

    def qualities(self) -> dict[str, float]:
        segmentation, recognition = self.iou / (self.tp or 1), self.tp / (self.weight or 1)
        return {"pq": segmentation * recognition, "sq": segmentation, "rq": recognition}


class Tallies(defaultdict[Any, _Tally]):
    def __init__(self) -> None:
        super().__init__(_Tally)

    def __iadd__(self, other: Self) -> Self:
        for category, tally in other.items():
            for name, count in vars(tally).items():
                vars(self[category])[name] += count
        return self

    def pq_average(
        self, categories: dict[Any, Any], isthing: bool | None
    ) -> tuple[dict[str, float], dict[Any, dict[str, float]]]:
        """The means over the categories that occur, and each category's own figures."""
        wanted = [key for key, about in categories.items() if isthing in (None, about["isthing"])]
        each = {key: self[key].qualities() for key in wanted}
        seen = [each[key] for key in wanted if self[key].weight]
        means = {name: fmean([one[name] for one in seen] or [0]) for name in _METRICS}
        return {**means, "n": len(seen)}, each


def stand_in_for_package() -> None:
    """For MMDetection 3, which imports it in several places. An installed one is left alone."""
    if find_spec("panopticapi"):
        return
    contents: dict[str, dict[str, Any]] = {
        "panopticapi.evaluation": {"OFFSET": 256**3, "VOID": 0, "PQStat": Tallies},
        "panopticapi.utils": {"id2rgb": segment_colours, "rgb2id": segment_ids},
        "panopticapi": {},
    }
    for name, content in contents.items():
        vars(module := module_from_spec(ModuleSpec(name, None, is_package=True))).update(content)
        sys.modules[name] = module
