"""Whether heads and losses are given what their settings take for granted."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from mmdet.models import CrossEntropyLoss, FocalLoss, losses
from torch import nn

from odet.findings import Finding

_IOU_LOSSES = tuple(getattr(losses, name) for name in losses.__all__ if name.endswith("IoULoss"))
_STRIDE_RATIO = 1.7
_LEAST_CELLS = 4
_LEAST_SCORES = 12


@contextmanager
def watching_inputs(model: nn.Module, width: int, found: dict[str, Finding]) -> Iterator[None]:
    """Around a training step on a batch of that width. `found` is by the module's key."""

    def look(key: str, module: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        for check in (partial(_strides, width=width), _box_targets, _logits):
            if args and (fault := check(module, *args, weight=named.get("weight"))):
                found.setdefault(key, Finding("miswired", "warning", key, *fault))

    with ExitStack() as undo:
        for name, module in model.named_modules(prefix="model"):
            if _declared_strides(module) or isinstance(
                module, (*_IOU_LOSSES, CrossEntropyLoss, FocalLoss)
            ):
                undo.enter_context(
                    module.register_forward_pre_hook(partial(look, name), with_kwargs=True)
                )
        yield


def _declared_strides(module: nn.Module) -> list[float]:
    generator = vars(module).get("prior_generator")
    strides = vars(module).get("featmap_strides") or getattr(generator, "strides", None) or ()
    return [stride[0] if isinstance(stride, tuple) else stride for stride in strides]


def _strides(
    module: nn.Module, maps: Any, *_: Any, width: int, weight: Any
) -> tuple[str, str] | None:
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
    message = f"Its strides are {declared}, but those of the feature maps are about {actual}."
    return message, "Correct featmap_strides or the anchors' strides, or the neck's start_level."


def _box_targets(module: nn.Module, *args: Any, weight: Any) -> tuple[str, str] | None:
    if not isinstance(module, _IOU_LOSSES) or len(args) < 2 or args[1].shape[1:] != (4,):
        return None
    targets, weight = args[1], args[2] if len(args) > 2 else weight
    if weight is not None and len(targets):
        targets = targets[weight.reshape(len(targets), -1).sum(1) > 0]
    if len(targets) < 2 or (targets[:, 2:] > targets[:, :2]).all(1).float().mean() > 0.6:
        return None
    message = f"{type(module).__name__} needs corners of boxes, but gets offsets or sizes."
    return message, "Set reg_decoded_bbox=True in the head, or decode the boxes first."


def _logits(module: nn.Module, scores: Any, *_: Any, weight: Any) -> tuple[str, str] | None:
    if not isinstance(module, CrossEntropyLoss | FocalLoss) or getattr(module, "activated", False):
        return None
    producer = _producer(getattr(scores, "grad_fn", None))
    if not producer.startswith(("Softmax", "Sigmoid", "Relu")) or scores.numel() < _LEAST_SCORES:
        return None
    activation = producer.partition("Backward")[0].lower()
    message = f"{type(module).__name__} needs raw scores, but gets those of a {activation}."
    return message, "Take the activation out: the loss applies its own."


def _producer(node: Any) -> str:
    """The operation that made a tensor, past those that only rearrange it."""
    rearranging = ("View", "UnsafeView", "Reshape", "Permute", "Clone", "Cat", "Index", "Squeeze")
    while node is not None and node.name().startswith((*rearranging, "Select", "Slice")):
        node = node.next_functions[0][0]
    return "" if node is None else node.name()
