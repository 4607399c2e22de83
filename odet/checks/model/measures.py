"""Measure what a model makes of one batch, in terms in which two configs can be compared."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from odet.config.components import role_classes
from odet.framework import framework
from odet.virtual_gpu.placement import tensors_in

_PARTS_WITH_FEATURES = ("backbone", "neck")


@dataclass
class Measures:
    """A scale is a root mean square. Each dictionary is by the name of a part or of a loss term."""

    input_scale: float | None = None
    feature_scales: dict[str, float] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    trained_shares: dict[str, float] = field(default_factory=dict)
    boxes_assigned: int = 0
    boxes_with_a_positive: int = 0

    @property
    def matched_share(self) -> float | None:
        """The share of boxes that a dense head's assigner gives an anchor or a point."""
        return self.boxes_with_a_positive / self.boxes_assigned if self.boxes_assigned else None


@contextmanager
def measured(model: nn.Module, batch: Mapping[str, Any], into: Measures) -> Iterator[None]:
    """Fill in `into` from the forward pass inside."""
    into.input_scale = _scale(framework().batch_parts(batch).get("img"))

    def note_features(name: str, part: nn.Module, inputs: Any, output: Any) -> None:
        if (scale := _scale(output)) is not None:
            into.feature_scales[name] = scale

    def note_losses(_: nn.Module, inputs: Any, losses: Any) -> None:
        for name, value in losses.items() if isinstance(losses, Mapping) else ():
            if "loss" in name:
                parts = tensors_in([value])
                into.losses[name] = sum(float(part.detach().float().mean()) for part in parts)

    with ExitStack() as undo:
        undo.enter_context(model.register_forward_hook(note_losses))
        for name, part in model.named_children():
            if name in _PARTS_WITH_FEATURES:
                undo.enter_context(part.register_forward_hook(partial(note_features, name)))
            if size := sum(weight.numel() for weight in part.parameters()):
                trained = sum(one.numel() for one in part.parameters() if one.requires_grad)
                into.trained_shares[name] = trained / size
        heads = (one for one in model.modules() if isinstance(one, role_classes("class head")))
        for assigner in filter(None, (getattr(head, "assigner", None) for head in heads)):
            if hasattr(assigner, "assign"):
                counted = partial(_observed_call, assigner.assign, into)
                undo.enter_context(patch.object(assigner, "assign", counted))
        yield


def _scale(value: Any) -> float | None:
    maps = [one.detach().float() for one in tensors_in([value]) if one.numel()]
    return max((float(one.square().mean().sqrt()) for one in maps), default=None)


def _observed_call(assign: Callable[..., Any], into: Measures, *args: Any, **kwargs: Any) -> Any:
    with _disable_current_modes():  # Overlaps are computed even in a step that only sizes tensors.
        result = assign(*args, **kwargs)
    boxes_of_anchors = getattr(result, "gt_inds", None)
    if isinstance(boxes_of_anchors, torch.Tensor):
        into.boxes_assigned += result.num_gts
        into.boxes_with_a_positive += len(boxes_of_anchors[boxes_of_anchors > 0].unique())
    return result
