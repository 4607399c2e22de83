"""Keep each class's AP, which MMDetection's data sets compute and only print."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from mmdet.core import eval_map
from mmdet.datasets import custom, openimages, voc

ClassScores = dict[str, dict[str, float | None]]
"""By the name of the score that is their mean, then by class. None where a class has no box."""

_kept: ContextVar[ClassScores | None] = ContextVar("class scores", default=None)


def install() -> None:
    for module in (custom, openimages, voc):
        module.eval_map = _eval_map


@contextmanager
def keeping_class_scores() -> Iterator[ClassScores]:
    scores: ClassScores = {}
    token = _kept.set(scores)
    try:
        yield scores
    finally:
        _kept.reset(token)


def _keep(name: str, classes: Iterable[Any], scores: Iterable[float | None]) -> None:
    if (kept := _kept.get()) is not None:
        kept[name] = dict(zip(map(str, classes), scores, strict=False))


def keep_coco_scores(scoring: Any) -> None:
    """From a `COCOeval` that has accumulated."""
    settings = scoring.params
    if not settings.useCats or settings.iouType not in ("bbox", "segm"):
        return
    names = [scoring.cocoGt.cats[category]["name"] for category in settings.catIds]
    limits, precision = list(settings.maxDets), np.asarray(scoring.eval["precision"])
    # As pycocotools' summary has it: mAP is for 100 detections, AP50 for the largest limit.
    if 100 in limits:
        _keep(f"{settings.iouType}_mAP", names, _means(precision[..., 0, limits.index(100)]))
    at_half = precision[np.asarray(settings.iouThrs) == 0.5]
    _keep(f"{settings.iouType}_mAP_50", names, _means(at_half[..., 0, -1]))


def _means(precision: np.ndarray) -> Iterator[float | None]:
    for of_class in np.moveaxis(precision, -1, 0):
        yield float(of_class[of_class > -1].mean()) if (of_class > -1).any() else None


def _eval_map(results: Any, truth: Any, **settings: Any) -> tuple[Any, Sequence[Any]]:
    mean, by_class = eval_map(results, truth, **settings)
    if not settings.get("scale_ranges"):
        names = settings.get("dataset")
        _keep(
            f"AP{int(settings.get('iou_thr', 0.5) * 100):02d}",
            names if isinstance(names, list | tuple) else range(len(by_class)),
            (float(one["ap"]) if one["num_gts"] else None for one in by_class),
        )
    return mean, by_class
