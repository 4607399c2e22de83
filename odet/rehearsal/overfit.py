"""Whether the model can learn a few images by heart, with the config's own optimizer."""

from collections.abc import Callable
from copy import deepcopy
from statistics import mean
from typing import Any

import numpy as np
import torch
from torch.nn.utils import clip_grad_norm_
from torchvision.ops import box_iou

from odet.data.detections import Detections
from odet.diagnostics.findings import Finding
from odet.diagnostics.tracebacks import describe
from odet.engine.state import all_groups
from odet.framework import framework
from odet.rehearsal.collector import FindingCollector
from odet.reporting.terminal import progress_counter

_WARM_UP = 20
_GRADIENT_NORM = 10.0
_EVALUATE_EVERY = 10
_LOSS_FALL = 0.5
_LOSS_GONE = 0.7
_ENOUGH_FOUND = 0.5
_IOU = 0.5


def overfit_one_batch(runner: Any, most_steps: int, collector: FindingCollector) -> Finding:
    """`runner` is a new one. Its hooks prepare the first step, and have no part in the rest."""
    with progress_counter("steps on one batch", most_steps) as advance:
        return judge_overfitting(*_train(runner, most_steps, advance, collector))


def _train(
    runner: Any, most_steps: int, advance: Callable[[], None], collector: FindingCollector
) -> tuple[list[float], float | None]:
    """The loss at each step, and the share of the boxes that the model finds in the end."""
    batch = runner.train_loader.batch_at(0)
    groups = all_groups(runner.optimizers.values())
    rates = [group.get("initial_lr", group["lr"]) for group in groups]
    runner.start_first_step(batch)
    losses: list[float] = []
    found = None
    while len(losses) < most_steps and np.isfinite(losses[-1:]).all():
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate * min((len(losses) + 1) / _WARM_UP, 1)
        losses.append(_step(runner, batch))
        advance()
        if len(losses) % _EVALUATE_EVERY == 0 or len(losses) == most_steps:
            found = _share_found(runner.wrapped_model, batch, collector)
            if _fall(losses) >= _LOSS_FALL and (found is None or found >= _ENOUGH_FOUND):
                break
    return losses, found


def _step(runner: Any, batch: Any) -> float:
    runner.model.zero_grad()
    loss = runner.loss_of(runner.wrapped_model.unpack(deepcopy(batch)))
    loss.backward()
    if clip_grad_norm_(runner.model.parameters(), _GRADIENT_NORM).isfinite():
        for optimizer in runner.optimizers.values():
            optimizer.step()
    return float(loss.detach())


def _fall(losses: list[float]) -> float:
    """As a share of the first."""
    return (losses[0] - mean(losses[-5:])) / (abs(losses[0]) or 1)


@torch.no_grad()
def _share_found(model: Any, batch: Any, collector: FindingCollector) -> float | None:
    """Of the boxes, by twice as many of the best detections. None if it cannot be told."""
    given = framework().batch_parts(unpacked := model.unpack(deepcopy(batch)))
    if not {"img", "img_metas", "gt_bboxes", "gt_labels"} <= given.keys():
        return None
    # Norm layers keep to the batch's statistics: their running ones lag far behind.
    norms = [part for part in model.modules() if hasattr(part, "running_mean") and part.training]
    model.eval()
    for norm in norms:
        norm.train()
    try:
        results = list(map(Detections.of, model.detect_in_training_batch(unpacked)))
    except Exception as error:  # It needs more than an image, or takes no training batch.
        cause = describe(error).splitlines()[0]
        collector.not_tested(f"what the overfitted model detects in its batch: it gave {cause}")
        return None
    finally:
        model.train()
    hits: list[bool] = []
    for found, boxes, labels in zip(results, given["gt_bboxes"], given["gt_labels"], strict=True):
        best = found.above(float(found.scores[: 2 * len(boxes)].min(initial=np.inf)))
        for label in labels.unique().tolist():
            truth, detections = boxes[labels == label].cpu(), best.boxes[best.labels == label]
            hits += (box_iou(truth, torch.from_numpy(detections)) >= _IOU).any(dim=1).tolist()
    return mean(hits) if hits else None


def judge_overfitting(losses: list[float], found: float | None) -> Finding:
    fall = _fall(losses)
    course = f"In {len(losses)} steps on one batch, the loss went from {losses[0]:.3g} to "
    course += f"{mean(losses[-5:]):.3g}" + (
        "." if found is None else f", and {found:.0%} of the boxes were found."
    )
    if fall > 1 and losses[-1] < -abs(losses[0]):
        code = "cannot-learn/unbounded-loss"
        fault, remedy = "The loss falls without limit.", "Look for a term with the wrong sign."
    elif not (fall >= _LOSS_FALL or (fall > 0 and (found or 0) >= _ENOUGH_FOUND)):
        code, fault = "cannot-learn/flat-loss", "The model does not learn."
        remedy = "Check the learning rate, what is frozen, and that the losses see the targets."
    elif found == 0 and fall >= _LOSS_GONE:
        code = "cannot-learn/no-detections"
        fault = "The model learns, but does not detect what it learnt."
        remedy = "Check that boxes and labels are decoded as they are encoded."
    else:
        more = (
            ""
            if found is None or found >= _ENOUGH_FOUND
            else "debug_config.overfit_steps gives it longer."
        )
        return Finding("overfit", "note", "model", f"The model learns. {course}", more)
    return Finding(code, "warning", "model", f"{fault} {course}", remedy)
