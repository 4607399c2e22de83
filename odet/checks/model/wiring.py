"""Check what heads, losses, assigners and box coders are given, and what they return."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from inspect import BoundArguments, ismethod, signature
from typing import Any, NamedTuple

import torch
from torch import nn

from odet.checks.context import Context
from odet.checks.records import Monitor
from odet.config.components import role_classes
from odet.diagnostics.findings import Finding
from odet.diagnostics.registry import Code, register_check
from odet.diagnostics.tracebacks import describe
from odet.diagnostics.user_code import place_of, user_parts

_STRIDE_RATIO = 1.7
_LEAST_CELLS = 4
_LEAST_SCORES = 12
_DECODING_ERROR_PIXELS = 1.0
_FAINT_LOSS = 0.02
# Autograd's names for the operations that change no value.
_REARRANGING = (
    *("View", "UnsafeView", "Reshape", "Permute", "Clone", "Cat"),
    *("Index", "Squeeze", "Select", "Slice"),
)


class _Fault(NamedTuple):
    code: str
    message: str
    remedy: str


class ModuleInputs(Monitor):
    """Looks at the inputs of each module that has strides, and of the framework's losses."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self.faults: dict[str, _Fault] = {}
        """By the module's config key."""

    def before_probe(self, batch: Mapping[str, Any], after_probe: ExitStack) -> None:
        if not torch.is_tensor(images := batch.get("img")):
            return
        losses = role_classes("iou loss") + role_classes("logit loss")
        for key, module in self.model.named_modules(prefix="model"):
            if _declared_strides(module) or isinstance(module, losses):
                look = partial(self._look, key, images.shape[-1])
                after_probe.enter_context(module.register_forward_pre_hook(look, with_kwargs=True))

    def _look(self, key: str, width: int, module: nn.Module, args: Any, kwargs: Any) -> None:
        with self.keeping_errors():
            if args and (
                fault := _wrong_strides(module, args[0], width)
                or _encoded_box_targets(module, args, kwargs.get("weight"))
                or _activated_scores(module, args[0])
            ):
                self.faults.setdefault(key, fault)


@register_check(
    stage="train",
    codes={
        "miswired/strides": Code(
            "A head's strides are not those of the feature maps that it gets, so its anchors or "
            "regions are in the wrong places.",
            example="`strides=[8, 16, 32]` with a neck whose first level has stride 4.",
            fix="Correct the strides, or the neck's `start_level`.",
        ),
        "miswired/box-targets": Code(
            "An IoU loss gets offsets or sizes, where it needs the corners of boxes.",
            example='`loss_bbox=dict(type="GIoULoss")` without `reg_decoded_bbox=True`.',
            fix="Set `reg_decoded_bbox=True` in the head.",
        ),
        "miswired/activated-scores": Code(
            "A classification loss gets scores that have been through an activation already.",
            example="A head that returns `cls_score.sigmoid()` to `FocalLoss`.",
            fix="Remove the activation. The loss applies its own.",
        ),
    },
)
def check_module_inputs(context: Context) -> Iterator[Finding]:
    for key, fault in context.training.monitors[ModuleInputs].faults.items():
        yield Finding(fault.code, "warning", key, fault.message, fault.remedy)


def _declared_strides(module: nn.Module) -> list[float]:
    generator = vars(module).get("prior_generator")
    strides = vars(module).get("featmap_strides") or getattr(generator, "strides", None) or ()
    return [stride[0] if isinstance(stride, tuple) else stride for stride in strides]


def _wrong_strides(module: nn.Module, maps: Any, width: int) -> _Fault | None:
    declared = _declared_strides(module)
    if not (declared and isinstance(maps, list | tuple) and all(map(torch.is_tensor, maps))):
        return None
    cells = [level.shape[-1] for level in maps[: len(declared)]]
    ratios = (
        width / n / stride for n, stride in zip(cells, declared, strict=False) if n >= _LEAST_CELLS
    )
    if all(1 / _STRIDE_RATIO < ratio < _STRIDE_RATIO for ratio in ratios):
        return None
    actual = [2 ** round(math.log2(width / n)) for n in cells]
    return _Fault(
        "miswired/strides",
        f"Its strides are {declared}, but those of the feature maps are about {actual}.",
        "Correct featmap_strides or the anchors' strides, or the neck's start_level.",
    )


def _encoded_box_targets(module: nn.Module, args: Any, weight: Any) -> _Fault | None:
    is_iou_loss = isinstance(module, role_classes("iou loss"))
    if not is_iou_loss or len(args) < 2 or args[1].shape[1:] != (4,):
        return None
    targets, weight = args[1], args[2] if len(args) > 2 else weight
    if weight is not None and len(targets):
        targets = targets[weight.reshape(len(targets), -1).sum(1) > 0]
    if len(targets) < 2 or (targets[:, 2:] > targets[:, :2]).all(1).float().mean() > 0.6:
        return None
    return _Fault(
        "miswired/box-targets",
        f"{type(module).__name__} needs corners of boxes, but gets offsets or sizes.",
        "Set reg_decoded_bbox=True in the head, or decode the boxes first.",
    )


def _activated_scores(module: nn.Module, scores: Any) -> _Fault | None:
    if not isinstance(module, role_classes("logit loss")) or getattr(module, "activated", False):
        return None
    node = getattr(scores, "grad_fn", None)
    while node is not None and node.name().startswith(_REARRANGING):
        node = node.next_functions[0][0]
    operation = "" if node is None else node.name().partition("Backward")[0].lower()
    if operation not in ("softmax", "sigmoid", "relu") or scores.numel() < _LEAST_SCORES:
        return None
    return _Fault(
        "miswired/activated-scores",
        f"{type(module).__name__} needs raw scores, but gets those of a {operation}.",
        "Take the activation out: the loss applies its own.",
    )


_Judge = Callable[[Any, Any, BoundArguments], _Fault | None]


class TargetCalls(Monitor):
    """Looks at each call of the user's assigners, box coders and losses.

    torch has hooks for modules only, so their methods are wrapped for the length of a probe.
    """

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self.faults: dict[str, _Fault] = {}
        """By the file and line of the class."""
        self.not_understood: dict[str, Exception] = {}

    def before_probe(self, batch: Mapping[str, Any], after_probe: ExitStack) -> None:
        modules = self.model.named_modules()
        losses = {id(module) for name, module in modules if "loss" in name.rpartition(".")[2]}
        for part in user_parts(self.model):
            judges: dict[str, _Judge] = {"assign": _judge_assignment, "encode": _judge_encoding}
            for name, judge in ({"forward": _judge_loss} if id(part) in losses else judges).items():
                if ismethod(method := getattr(part, name, None)):
                    setattr(part, name, partial(self._observed_call, part, method, judge))
                    after_probe.callback(delattr, part, name)

    def _observed_call(
        self, part: Any, method: Any, judge: _Judge, /, *args: Any, **kwargs: Any
    ) -> Any:
        result, name = method(*args, **kwargs), type(part).__name__
        try:
            with torch.no_grad():
                fault = judge(part, result, signature(method).bind(*args, **kwargs))
        except Exception as error:  # It takes or gives values in a form of its own.
            self.not_understood.setdefault(f"{name}.{method.__name__}", error.with_traceback(None))
        else:
            if fault:
                fault = fault._replace(message=f"{name} {fault.message}.")
                self.faults.setdefault(place_of(part), fault)
        return result


@register_check(
    stage="train",
    codes={
        "miswired/assigner": Code(
            "Your assigner gives anchors the wrong boxes or the wrong labels.",
            example="`gt_inds = overlaps.argmax(0)`, which counts boxes from 0.",
            fix="Count boxes from 1 in `gt_inds`. 0 is background, and -1 is ignored.",
        ),
        "miswired/box-coder": Code(
            "Your box coder's `decode` does not undo its `encode`, so detections are misplaced.",
            example="An `encode` that divides by `target_stds`, and a `decode` that forgets them.",
            fix="Make `decode(priors, encode(priors, boxes))` give the boxes back.",
        ),
        "miswired/loss-weight": Code(
            "Your loss counts anchors whose `weight` is 0, which have no target.",
            example="`return F.l1_loss(pred, target)`",
            fix="Multiply each element by `weight`.",
        ),
        "miswired/loss-average": Code(
            "Your loss ignores `avg_factor` and averages over all anchors, so it is far too small.",
            example="`return (loss * weight).mean()`",
            fix="Divide the sum by `avg_factor`.",
        ),
    },
)
def check_targets(context: Context) -> Iterator[Finding]:
    calls = context.training.monitors[TargetCalls]
    for where, fault in calls.faults.items():
        yield Finding(fault.code, "warning", where, fault.message, fault.remedy)
    for method, error in calls.not_understood.items():
        cause = describe(error).splitlines()[0]
        context.not_tested(f"the results of {method}: they have a form of their own ({cause})")


def _judge_assignment(assigner: Any, result: Any, call: BoundArguments) -> _Fault | None:
    from torchvision.ops import box_iou  # It would double the time that `odet explain` takes.

    given = _assigner_inputs(call.arguments)
    remedy = "gt_inds counts boxes from 1; 0 is background, and -1 is ignored."
    is_positive = result.gt_inds > 0
    owners = result.gt_inds[is_positive] - 1
    if not len(owners):
        return None
    has_labels = result.labels is not None and given.get("gt_labels") is not None
    if has_labels and not torch.equal(result.labels[is_positive], given["gt_labels"][owners]):
        fault = "gives anchors other labels than those of their boxes"
        return _Fault("miswired/assigner", fault, remedy)
    overlaps = box_iou(given["bboxes"][is_positive, :4], given["gt_bboxes"])
    own, best = overlaps[range(len(owners)), owners], overlaps.amax(dim=1)
    if len(owners) > 2 and (2 * own < best).float().mean() > 0.75:
        fault = "assigns most anchors to a box, while another fits far better"
        return _Fault("miswired/assigner", fault, remedy)
    return None


def _assigner_inputs(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """MMDetection 3 passes the anchors and the ground truth as instances."""
    if (truth := given.get("gt_instances")) is None:
        return given
    anchors = given["pred_instances"].priors
    if not (anchors[:, 2:4] > anchors[:, :2]).all():  # They are points, with their strides.
        anchors = given["pred_instances"].bboxes
    return {"bboxes": anchors, "gt_bboxes": truth.bboxes, "gt_labels": truth.labels}


def _judge_encoding(coder: Any, encoded: Any, call: BoundArguments) -> _Fault | None:
    priors, boxes = call.arguments.values()
    decoded = coder.decode(priors, encoded)
    error = (decoded - boxes).abs().amax(dim=-1).median()
    if decoded.shape == boxes.shape and error > _DECODING_ERROR_PIXELS:
        fault = f"decodes its own targets about {error:.0f} pixels off their boxes"
        return _Fault("miswired/box-coder", fault, "decode() must undo encode().")
    return None


def _judge_loss(loss: Any, value: Any, call: BoundArguments) -> _Fault | None:
    given = dict(zip(call.signature.parameters, call.args, strict=False)) | call.kwargs

    def loss_with(**changes: Any) -> Any:
        unwrapped = deepcopy(loss, {id(loss.forward): None})  # A copy, since it may keep state.
        return type(loss).forward(unwrapped, **given | changes)

    (name, predicted), weight = next(iter(given.items())), given.get("weight")
    if (
        torch.is_tensor(weight)
        and weight.ndim
        and len(weight) == len(predicted)
        and not weight.all()
    ):
        moved = predicted.clone()
        moved[~weight.reshape(len(weight), -1).bool().any(dim=1)] += 1
        # The last call shows that it is not random, and keeps no state that would move it.
        other, first, second = (loss_with(**{name: one}) for one in (moved, predicted, predicted))
        if torch.equal(first, second) and not torch.allclose(other, first, rtol=1e-3, atol=0):
            fault = "changes with predictions whose `weight` is 0, so it trains on those too"
            remedy = "Multiply each element by `weight`, before any sum or mean."
            return _Fault("miswired/loss-weight", fault, remedy)
    # A loss that divides by a count of its own is as large as any other, and is sound.
    count = given.get("avg_factor")
    if count and value < _FAINT_LOSS and loss_with(avg_factor=count * 2) == value != 0:
        fault = f"ignores `avg_factor`, and is only {float(value):.1g}"
        remedy = "Divide the sum by it: a mean over all anchors is far too small."
        return _Fault("miswired/loss-average", fault, remedy)
    return None
