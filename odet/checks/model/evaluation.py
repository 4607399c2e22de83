"""Check the model's detections, and that the ground truth would get a perfect metric."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from pycocotools import mask as mask_codec

from odet.checks.context import Context
from odet.checks.pipeline.sampling import search_hard_images
from odet.config.keys import keys
from odet.config.sections import Section
from odet.config.settings import SCORE_THRESHOLDS
from odet.data.built_datasets import built_sources
from odet.data.detections import Detections
from odet.diagnostics.findings import Finding, OdetError
from odet.diagnostics.registry import Code, register_check
from odet.diagnostics.tracebacks import describe
from odet.diagnostics.user_code import has_user_code
from odet.framework import framework
from odet.project.generation import generation
from odet.seeding import seed_everything

# Average precision or recall over all sizes of object.
_OVERALL = re.compile(r"(.+/)?(\w+_)?(m?AP(_?\d\d)?|AR@\d+)")
_PANOPTIC = {"pan_results", "pred_panoptic_seg"}
_LEAST_IMAGES = 8
_NEARLY = 0.9  # Evaluation may count a few boxes that `get_ann_info` leaves out.

_SCALE_TOLERANCE = 0.08


@register_check(
    stage="evaluate",
    codes={
        "imperfect-score/ground-truth": Code(
            "The ground truth, given as detections, gets a metric under 0.9. No model "
            "can do better.",
            example="A dataset class that maps labels in training, but not in `evaluate`.",
            fix="Make evaluation read labels and boxes as training does.",
        ),
        "imperfect-score/best-rule": Code(
            "`evaluation.rule` says that less is better, so the worst checkpoint is kept "
            "as the best.",
            example='`evaluation = dict(save_best="bbox_mAP", rule="less")`',
            fix="Remove `rule`.",
        ),
    },
)
def check_ground_truth_is_perfect(context: Context) -> Iterator[Finding]:
    like = context.evaluation.result
    if not _has_boxes(like):
        context.not_tested("evaluating the ground truth: the model's results have another form")
        return
    with context.running_experiment("With the ground truth as detections."):
        for source in built_sources(context.evaluation.dataset):
            # The hard images cover the dataset's classes.
            hard = {pick.index for pick in search_hard_images(source, "validation", context).picks}
            first = range(min(len(source), _LEAST_IMAGES))
            framework().keep_images(source, sorted(hard.union(first)))
            yield from _evaluate_ground_truth(source, like, context.runner.evaluation_hook)


def _has_boxes(result: Any) -> bool:
    try:
        Detections.of(result)
    except (OdetError, TypeError, ValueError):  # The caller lists what goes untested.
        return False
    return not (isinstance(result, dict) and result.keys() & _PANOPTIC)


def _evaluate_ground_truth(source: Any, like: Any, evaluation: Any) -> Iterator[Finding]:
    """`like` is one of the model's own results, whose form the ground truth is given."""
    has_masks = Detections.of(like).masks is not None
    truth = [_as_detections(source, index, has_masks=has_masks) for index in range(len(source))]
    if max((np.max(one.boxes, initial=0) for one in truth), default=0) <= 1:
        return  # No boxes, or a format that keeps fractions and scales them as it evaluates.
    results = [framework().result_like(like, one, source, at) for at, one in enumerate(truth)]
    metrics = evaluation.metrics_of(source, results)
    scores = {k: v for k, v in metrics.items() if _OVERALL.fullmatch(k)}
    # pycocotools gives -1 for a threshold that is not asked for. Some datasets give percent.
    judged = {k: v for k, v in scores.items() if v >= 0 or not k[-1].isdigit()}
    if poor := {k: v for k, v in judged.items() if not (v / 100 if v > 1 else v) >= _NEARLY}:
        listing = ", ".join(f"{name} {score:.3g}" for name, score in poor.items())
        yield Finding(
            "imperfect-score/ground-truth",
            "warning",
            keys().metrics(),
            f"The ground truth of {len(source)} images, given as detections, gets {listing}.",
            "No model can do better. Check that the dataset maps labels and boxes in evaluation as "
            "it does in training, and settings such as proposal_nums, which must include 100."
            + " In the pipeline, LoadAnnotations must follow Resize."
            * (generation() == 3),
        )
    key = evaluation.key_indicator if evaluation.save_best else None
    if key in scores and evaluation.rule == "less":
        message = f"More {key} is better, so the worst checkpoint would be kept as the best."
        yield Finding(
            "imperfect-score/best-rule", "warning", f"{keys().best}.rule", message, "Remove it."
        )


def _as_detections(source: Any, index: int, *, has_masks: bool) -> Detections:
    truth, image = framework().annotation_of(source, index), framework().listed_image(source, index)
    boxes = np.reshape(truth["bboxes"], (-1, 4)).astype(np.float32)
    shapes = zip(truth.get("masks") or [None] * len(boxes), boxes, strict=False)
    masks = [_encoded(*one, (image.height, image.width)) for one in shapes] if has_masks else None
    return Detections(
        boxes, np.ones(len(boxes), np.float32), np.asarray(truth["labels"], int), masks
    )


def _encoded(mask: Any, box: np.ndarray, size: tuple[int, int]) -> Any:
    if isinstance(mask, dict):
        return mask_codec.frPyObjects(mask, *size) if type(mask["counts"]) is list else dict(mask)
    left, top, right, bottom = box.tolist()
    polygons = [polygon for polygon in mask or () if len(polygon) >= 6]
    outline = polygons or [[left, top, right, top, right, bottom, left, bottom]]
    return mask_codec.merge(mask_codec.frPyObjects(outline, *size))


@register_check(
    stage="evaluate",
    codes={
        "bad-detections/not-corners": Code(
            "Your model's boxes are not left, top, right and bottom, so its metrics would be 0.",
            example="`simple_test` returns x, y, width and height.",
            fix="Return the corners, and then the score.",
        ),
        "bad-detections/random": Code(
            "Your model detects differently each time that it sees the same image.",
            example="`F.dropout(x, 0.5)`, which is active in evaluation too.",
            fix="Pass `training=self.training` to dropout and to any other noise.",
        ),
        "bad-detections/not-rescaled": Code(
            "Your model's boxes are not scaled back to the original image when `rescale` is set.",
            example="`simple_test` does not pass `rescale` on to the head.",
            fix="Divide the boxes by each image's own `scale_factor`, once.",
        ),
    },
)
def check_detections(context: Context) -> Iterator[Finding]:
    model, loader = context.runner.wrapped_model, context.runner.evaluation_hook.dataloader
    if not has_user_code(context.model) or context.runner.world_size > 1:
        return
    with context.running_experiment():
        yield from _check_boxes(model, loader.batch_at(0), context)
    with context.running_experiment("With an image in which nothing is detected."):
        _detect_nothing(model, loader)


def _detect_nothing(model: Any, loader: Any) -> None:
    """Predict with thresholds that no score reaches, as in the first epochs of many runs."""
    held = (getattr(module, "test_cfg", None) for module in model.modules())
    settings = [getattr(one, "_cfg_dict", one) for one in held]
    with ExitStack() as undo:
        # A model with several heads may have a list of them.
        for part in Section({"all": settings}).walk("all"):
            for name in part.values.keys() & set(SCORE_THRESHOLDS):
                undo.callback(part.values.__setitem__, name, part.values[name])
                part.values[name] = 2.0
        undo.enter_context(torch.no_grad())
        model.eval()
        for batch in loader:
            for result in model.detect_in(batch):
                framework().with_masks_encoded(result)


def _check_boxes(model: Any, given: dict[str, Any], context: Context) -> Iterator[Finding]:
    model.eval()
    batch = _with_last_image_halved(model.unpack(deepcopy(given), training=False))
    boxes, again = (_boxes(model, batch, True, seed) for seed in (0, 1))
    if not len(boxes):
        return
    if not np.isfinite(boxes).all() or (boxes[:, 2:4] < boxes[:, :2]).any(axis=1).mean() > 0.2:
        yield _fault(
            "bad-detections/not-corners",
            "Its boxes are not corners.",
            "Return left, top, right, bottom and score.",
        )
    elif boxes.shape != again.shape or not np.allclose(boxes, again, atol=1e-4):
        remedy = "Give dropout and any noise `training=self.training`."
        yield _fault(
            "bad-detections/random", "It detects differently in the same image each time.", remedy
        )
    elif len(of_views := framework().last_image_metadata(batch)) == 1:
        try:
            unscaled = _boxes(model, batch, False, 0)
        except Exception as error:  # A real run always passes `rescale`.
            cause = describe(error).splitlines()[0]
            context.not_tested(f"the scale of the detections: without rescale, it gave {cause}")
            return
        if np.array_equal(boxes, unscaled):  # It ignores the argument, but may always rescale.
            whole = _boxes(model, model.unpack(deepcopy(given), training=False), True, 0)
            if not np.array_equal(boxes, whole):
                return
        if len(unscaled):
            yield from _check_scale(boxes, unscaled, of_views[0])


def _with_last_image_halved(batch: dict[str, Any]) -> dict[str, Any]:
    """As if its file were half the size, so that its factor is neither 1 nor another's."""
    changes = list(map(_halved, framework().last_image_metadata(batch)))
    framework().set_last_image_metadata(batch, changes)
    return batch


def _halved(facts: dict[str, Any]) -> dict[str, Any]:
    if not {"ori_shape", "scale_factor"} <= facts.keys():
        return {}
    (height, width, *channels), factor = facts["ori_shape"], facts["scale_factor"]
    doubled = tuple(2 * one for one in factor) if isinstance(factor, tuple) else 2 * factor
    return {"ori_shape": (height // 2, width // 2, *channels), "scale_factor": doubled}


def _check_scale(
    boxes: np.ndarray, unscaled: np.ndarray, facts: dict[str, Any]
) -> Iterator[Finding]:
    if "border" in facts or unscaled[:, :4].sum() <= 0:
        return  # The image was moved too.
    expected = (unscaled[:, :4] / np.resize(facts.get("scale_factor", 1), 4)).mean()
    if abs((ratio := boxes[:, :4].mean() / expected) - 1) > _SCALE_TOLERANCE:
        message = f"With rescale=True, its boxes are {ratio:.2g} times what the image's size asks."
        yield _fault(
            "bad-detections/not-rescaled",
            message,
            "Pass `rescale` on, and divide by each image's own scale_factor once if it is set.",
        )


def _boxes(model: Any, batch: dict[str, Any], rescale: bool, seed: int) -> np.ndarray:
    """All of the last image's, if the results have boxes by class."""
    seed_everything(seed)
    with torch.no_grad():
        result = model.detect(deepcopy(batch), rescale=rescale)[-1]
    if not _has_boxes(result):
        return np.zeros((0, 5))
    found = Detections.of(result)
    return np.column_stack([found.boxes, found.scores])


def _fault(code: str, message: str, remedy: str) -> Finding:
    return Finding(code, "warning", "model", message, remedy)
