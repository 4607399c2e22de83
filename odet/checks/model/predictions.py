"""What a detector's results must be, whatever its weights."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from odet.engine.seeding import seed_everything
from odet.findings import Finding

_SCALE_TOLERANCE = 0.08


def check_predictions(model: Any, batch: dict[str, Any]) -> Iterator[Finding]:
    """`model` is the wrapped one, and `batch` is of a test pipeline."""
    model.eval()
    batch = _with_last_picture_halved(model.unpack(deepcopy(batch)))
    runs = ((True, 0), (True, 1), (False, 0))
    boxes, again, unscaled = (_boxes(model, batch, rescale, seed) for rescale, seed in runs)
    if not len(boxes):
        return
    if not np.isfinite(boxes).all() or (boxes[:, 2:4] < boxes[:, :2]).any(axis=1).mean() > 0.2:
        yield _fault("Its boxes are not corners.", "Return left, top, right, bottom and score.")
    elif boxes.shape != again.shape or not np.allclose(boxes, again, atol=1e-4):
        remedy = "Give dropout and any noise `training=self.training`."
        yield _fault("It detects differently in the same picture each time.", remedy)
    elif len(unscaled) and len(batch["img_metas"]) == 1:
        yield from _check_scale(boxes, unscaled, batch["img_metas"][0][-1])


def _with_last_picture_halved(batch: dict[str, Any]) -> dict[str, Any]:
    """As if its file were half the size, so that its factor is neither 1 nor another's."""
    last = (view[-1] for view in batch["img_metas"])
    for facts in (facts for facts in last if {"ori_shape", "scale_factor"} <= facts.keys()):
        height, width, *channels = facts["ori_shape"]
        facts["ori_shape"] = (height // 2, width // 2, *channels)
        facts["scale_factor"] = facts["scale_factor"] * 2
    return batch


def _check_scale(
    boxes: np.ndarray, unscaled: np.ndarray, facts: dict[str, Any]
) -> Iterator[Finding]:
    if "border" in facts or unscaled[:, :4].sum() <= 0:
        return  # The picture was moved too.
    expected = (unscaled[:, :4] / np.resize(facts.get("scale_factor", 1), 4)).mean()
    if abs((ratio := boxes[:, :4].mean() / expected) - 1) > _SCALE_TOLERANCE:
        message = (
            f"With rescale=True, its boxes are {ratio:.2g} times what the picture's size asks."
        )
        yield _fault(
            message,
            "Pass `rescale` on, and divide by each picture's own scale_factor once if it is set.",
        )


def _boxes(model: Any, batch: dict[str, Any], rescale: bool, seed: int) -> np.ndarray:
    """All of the last picture's, if the results have boxes by class."""
    seed_everything(seed)
    with torch.no_grad():
        result = model(return_loss=False, rescale=rescale, **deepcopy(batch))[-1]
    by_class = result[0] if isinstance(result, tuple) else result
    return np.vstack(by_class) if isinstance(by_class, list) else np.zeros((0, 5))


def _fault(message: str, remedy: str) -> Finding:
    return Finding("bad-detections", "warning", "model", message, remedy)
