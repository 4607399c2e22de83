"""Whether the user's assigners and box coders keep the rules that heads rely on."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from mmdet.core import bbox_overlaps

from odet.checks.own_code import place_of, users_parts
from odet.findings import Finding

_Fault = tuple[str, str] | None
_PIXELS = 1.0


@contextmanager
def watching_targets(model: Any, found: dict[str, Finding]) -> Iterator[None]:
    """Around a training step. `found` is by the place of the class."""

    def call(part: Any, real: Any, judge: Callable[..., _Fault], *args: Any, **named: Any) -> Any:
        result = real(*args, **named)
        with suppress(Exception), torch.no_grad():  # It may take or give a form of its own.
            if fault := judge(part, result, inspect.signature(real).bind(*args, **named).arguments):
                where, message = place_of(part), f"{type(part).__name__} {fault[0]}."
                found.setdefault(where, Finding("miswired", "warning", where, message, fault[1]))
        return result

    with ExitStack() as undo:
        for part in users_parts(model):
            for name, judge in (("assign", _judge_assignment), ("encode", _judge_encoding)):
                if inspect.ismethod(real := getattr(part, name, None)):
                    setattr(part, name, partial(call, part, real, judge))
                    undo.callback(delattr, part, name)
        yield


def _judge_assignment(assigner: Any, result: Any, given: dict[str, Any]) -> _Fault:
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


def _judge_encoding(coder: Any, encoded: Any, given: dict[str, Any]) -> _Fault:
    priors, boxes = given.values()
    decoded = coder.decode(priors, encoded)
    error = (decoded - boxes).abs().amax(dim=-1).median()
    if decoded.shape == boxes.shape and error > _PIXELS:
        fault = f"decodes its own targets about {error:.0f} pixels off their boxes"
        return fault, "decode() must undo encode()."
    return None
