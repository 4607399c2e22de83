"""Record which loss terms and gradients a training step has."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from odet.framework import framework


@dataclass(frozen=True)
class LossTerm:
    value: float
    has_gradient: bool


@dataclass
class Step:
    label: str
    """Such as "a batch with no boxes"."""
    is_possible: bool = True
    """Whether the real run can meet such a batch."""
    has_boxes: bool = True
    terms: dict[str, LossTerm] = field(default_factory=dict)
    flat: list[str] | None = None
    """Terms with a value and a graph, but only gradients of 0. None if that was not tried."""
    gradients: Counter[str] = field(default_factory=Counter)
    """How often each parameter got one."""
    trainable: frozenset[str] = frozenset()
    leaves: list[torch.Tensor] = field(default_factory=list)
    """The parameters that the loss depends on."""
    is_recomputed: bool = False
    """Whether part of it runs again in the backward pass, as with `with_cp`."""


@contextmanager
def recorded(model: nn.Module, step: Step, *, tries_each_term: bool = False) -> Iterator[None]:
    """Fill in `step` from the forward and backward pass inside."""
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    step.trainable = frozenset(trainable)

    def note(_: nn.Module, __: Any, batch: dict[str, Any], losses: Any) -> None:
        if isinstance(boxes := framework().batch_parts(batch).get("gt_bboxes"), list):
            step.has_boxes = any(map(len, boxes))
        _note_terms(losses, step, tries_each_term)

    handles = [model.register_forward_hook(note, with_kwargs=True)]
    handles += [
        parameter.register_post_accumulate_grad_hook(partial(_count, step, name))
        for name, parameter in trainable.items()
    ]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _count(step: Step, name: str, parameter: torch.Tensor) -> None:
    step.gradients[name] += 1


def _note_terms(losses: Any, step: Step, tries_each: bool) -> None:
    if not isinstance(losses, Mapping):
        return
    roots, sums = [], {}
    for name, value in losses.items():
        listed = value if isinstance(value, list) else [value]
        parts = [part for part in listed if isinstance(part, torch.Tensor)]
        total = sum(float(part.detach().float().mean()) for part in parts)
        step.terms[name] = LossTerm(total, any(part.requires_grad for part in parts))
        if "loss" in name and step.terms[name].has_gradient:
            roots += [part.grad_fn for part in parts]
            sums[name] = sum(part.mean() for part in parts)
    for node in graph_of(roots):
        step.is_recomputed |= "CheckpointFunction" in node.name()
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
            step.leaves.append(leaf)
    if tries_each and step.has_boxes and step.leaves and not step.is_recomputed:
        step.flat = [name for name, term in sums.items() if _is_flat(term, step.leaves)]


def _is_flat(term: Any, leaves: list[torch.Tensor]) -> bool:
    """The nearest parameter mostly settles it, and spares a backward pass through the backbone."""
    candidates = ([one] for one in islice(_nearest_parameters(term), 1))
    for parameters in (*candidates, leaves) if term != 0 else ():
        gradients = torch.autograd.grad(term, parameters, retain_graph=True, allow_unused=True)
        if any(one is not None and one.any() for one in gradients):
            return False
    return bool(term != 0)


def _nearest_parameters(term: torch.Tensor) -> Iterator[torch.Tensor]:
    nodes: list[Any] = [term.grad_fn]
    seen = {None, *nodes}
    for node in nodes:  # The list grows as it is read.
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
            yield leaf
        nodes += (new := [one for one, _ in node.next_functions if one not in seen])
        seen.update(new)


def graph_of(roots: list[Any]) -> Iterator[Any]:
    """The nodes of autograd's graph, from some `grad_fn`s back."""
    seen, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node
