"""The ground truth, given as detections, must score perfectly."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from mmdet.utils import get_root_logger
from pycocotools import mask as mask_codec

from odet.config.sections import Section
from odet.engine.evaluation import Evaluation
from odet.engine.quiet import prints_logged
from odet.engine.scores import numeric_scores
from odet.findings import Finding

# Average precision or recall over all sizes of object.
_OVERALL = re.compile(r"(\w+_)?(m?AP(_?\d\d)?|AR@\d+)")
_NEARLY = 0.9  # Scoring may count a few boxes that `get_ann_info` leaves out.


def check_detection_limit(root: Section, box_counts: list[int]) -> Iterator[Finding]:
    """`box_counts` are those of validation pictures."""
    for section in (
        part for owner in (root, *root.sections("model")) for part in owner.walk("test_cfg")
    ):
        most = section.get("max_per_img")
        if most and most > 0 and sum(box_counts):
            share = sum(min(count, most) for count in box_counts) / sum(box_counts)
            if share < _NEARLY:
                message = (
                    f"With {most} detections a picture, {share:.0%} of the boxes can be found."
                )
                remedy = f"Raise it: a validation picture has {max(box_counts)}."
                yield Finding(
                    "imperfect-score", "warning", section.key_of("max_per_img"), message, remedy
                )


def can_imitate(result: Any) -> bool:
    """Whether one picture's result has a form that ground truth can take."""
    return isinstance(result[0] if isinstance(result, tuple) else result, list | np.ndarray)


def check_perfect_score(source: Any, like: Any, evaluation: Evaluation) -> Iterator[Finding]:
    """`like` is one of the model's own results."""
    truth = [source.get_ann_info(index) for index in range(len(source))]
    if max((np.max(one["bboxes"], initial=0) for one in truth), default=0) <= 1:
        return  # No boxes, or a format that keeps fractions and scales them as it scores.
    results = [_imitate(like, *pair) for pair in zip(truth, source.data_infos, strict=True)]
    with prints_logged():
        metrics = source.evaluate(results, logger=get_root_logger(), **evaluation.eval_kwargs)
    scores = {k: v for k, v in numeric_scores(metrics).items() if _OVERALL.fullmatch(k)}
    # pycocotools gives -1 for a threshold that is not asked for. Some data sets give percent.
    judged = {k: v for k, v in scores.items() if v >= 0 or not k[-1].isdigit()}
    if poor := {k: v for k, v in judged.items() if not (v / 100 if v > 1 else v) >= _NEARLY}:
        listing = ", ".join(f"{name} {score:.3g}" for name, score in poor.items())
        yield Finding(
            "imperfect-score",
            "warning",
            "evaluation",
            f"The ground truth of {len(source)} pictures, given as detections, scores {listing}.",
            "No model will score more. Check that the data set maps labels and boxes in scoring as "
            "it does in training, and settings such as proposal_nums, which must include 100.",
        )
    key = evaluation.key_indicator if evaluation.save_best else None
    if key in scores and evaluation.rule == "less":
        message = f"More {key} is better, so the worst checkpoint would be kept as the best."
        yield Finding("imperfect-score", "warning", "evaluation.rule", message, "Remove it.")


def _imitate(like: Any, truth: dict[str, Any], picture: dict[str, Any]) -> Any:
    boxes = np.reshape(truth["bboxes"], (-1, 4))
    scored = np.hstack([boxes, np.ones((len(boxes), 1))]).astype(np.float32)
    if isinstance(like, np.ndarray):  # Proposals.
        return scored
    classes = range(len(like[0] if isinstance(like, tuple) else like))
    members = [np.flatnonzero(np.asarray(truth["labels"]) == label) for label in classes]
    by_class = [scored[chosen] for chosen in members]
    if not isinstance(like, tuple):
        return by_class
    shapes = truth.get("masks") or [None] * len(boxes)
    masks = [[_encoded(shapes[i], boxes[i], picture) for i in chosen] for chosen in members]
    return by_class, masks


def _encoded(mask: Any, box: np.ndarray, picture: dict[str, Any]) -> Any:
    size = picture["height"], picture["width"]
    if isinstance(mask, dict):
        return mask_codec.frPyObjects(mask, *size) if type(mask["counts"]) is list else dict(mask)
    left, top, right, bottom = box.tolist()
    polygons = [polygon for polygon in mask or () if len(polygon) >= 6]
    outline = polygons or [[left, top, right, top, right, bottom, left, bottom]]
    return mask_codec.merge(mask_codec.frPyObjects(outline, *size))
