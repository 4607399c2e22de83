"""Whether the user's assigners, box coders and losses keep the rules that heads rely on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial
from inspect import BoundArguments, ismethod, signature
from typing import Any

import torch
from mmdet.core import bbox_overlaps

from odet.checks.own_code import place_of, users_parts
from odet.findings import Finding

_Fault = tuple[str, str] | None
_PIXELS = 1.0
_FAINT = 0.02


@contextmanager
def watching_targets(model: Any, found: dict[str, Finding]) -> Iterator[None]:
    """Around a training step. `found` is by the place of the class."""

    def call(part: Any, real: Any, judge: Callable[..., _Fault], *args: Any, **named: Any) -> Any:
        result = real(*args, **named)
        with suppress(Exception), torch.no_grad():  # It may take or give a form of its own.
            if fault := judge(part, result, signature(real).bind(*args, **named)):
                where, message = place_of(part), f"{type(part).__name__} {fault[0]}."
                found.setdefault(where, Finding("miswired", "warning", where, message, fault[1]))
        return result

    losses = {id(one) for name, one in model.named_modules() if "loss" in name.rpartition(".")[2]}
    with ExitStack() as undo:
        for part in users_parts(model):
            judges = {"assign": _judge_assignment, "encode": _judge_encoding}
            for name, judge in ({"forward": _judge_loss} if id(part) in losses else judges).items():
                if ismethod(real := getattr(part, name, None)):
                    setattr(part, name, partial(call, part, real, judge))
                    undo.callback(delattr, part, name)
        yield


def _judge_assignment(assigner: Any, result: Any, call: BoundArguments) -> _Fault:
    given = call.arguments
    remedy = "gt_inds counts boxes from 1; 0 is background, and -1 is ignored."
    is_positive = result.gt_inds > 0
    owners = result.gt_inds[is_positive] - 1
    has_labels = result.labels is not None and given.get("gt_labels") is not None
    if has_labels and not torch.equal(result.labels[is_positive], given["gt_labels"][owners]):
        return "gives anchors other labels than those of their boxes", remedy
    overlaps = bbox_overlaps(given["bboxes"][is_positive, :4], given["gt_bboxes"])
    own, best = overlaps[range(len(owners)), owners], overlaps.amax(dim=1)
    if len(owners) > 2 and (2 * own < best).float().mean() > 0.75:
        return "assigns most anchors to a box, while another fits far better", remedy
    return None


def _judge_encoding(coder: Any, encoded: Any, call: BoundArguments) -> _Fault:
    priors, boxes = call.arguments.values()
    decoded = coder.decode(priors, encoded)
    error = (decoded - boxes).abs().amax(dim=-1).median()
    if decoded.shape == boxes.shape and error > _PIXELS:
        fault = f"decodes its own targets about {error:.0f} pixels off their boxes"
        return fault, "decode() must undo encode()."
    return None


def _judge_loss(loss: Any, value: Any, call: BoundArguments) -> _Fault:
    given = dict(zip(call.signature.parameters, call.args, strict=False)) | call.kwargs

    def ignores(name: str, factor: int) -> bool:
        twin = deepcopy(loss, {id(loss.forward): None})  # It may keep state.
        return bool(type(loss).forward(twin, **given | {name: given[name] * factor}) == value != 0)

    weight = given.get("weight")
    if torch.is_tensor(weight) and not weight.all() and ignores("weight", 0):
        return "ignores `weight`, and so trains on anchors that have no target", "Apply it."
    # One that divides by a count of its own is as large as any other.
    if given.get("avg_factor") and value < _FAINT and ignores("avg_factor", 2):
        fault = f"ignores `avg_factor`, and is only {float(value):.1g}"
        return fault, "Divide the sum by it: a mean over all anchors is far too small."
    return None
