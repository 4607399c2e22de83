"""Record which loss terms and gradients a training step has."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Term:
    value: float
    has_gradient: bool


@dataclass
class Step:
    label: str
    """Such as "a batch with no boxes"."""
    is_possible: bool = True
    """Whether the real run can meet such a batch."""
    terms: dict[str, Term] = field(default_factory=dict)
    gradients: Counter[str] = field(default_factory=Counter)
    """How often each parameter got one."""
    trainable: frozenset[str] = frozenset()
    leaves: list[torch.Tensor] = field(default_factory=list)
    """The parameters that the loss depends on."""
    is_recomputed: bool = False
    """Whether part of it runs again in the backward pass, as with `with_cp`."""


@contextmanager
def recorded(model: nn.Module, step: Step) -> Iterator[None]:
    """Fill in `step` from the forward and backward pass inside."""
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    step.trainable = frozenset(trainable)
    handles = [model.register_forward_hook(lambda _, __, losses: _note_terms(losses, step))]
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


def _note_terms(losses: Any, step: Step) -> None:
    if not isinstance(losses, Mapping):
        return
    roots = []
    for name, value in losses.items():
        listed = value if isinstance(value, list) else [value]
        parts = [part for part in listed if isinstance(part, torch.Tensor)]
        total = sum(float(part.detach().float().mean()) for part in parts)
        step.terms[name] = Term(total, any(part.requires_grad for part in parts))
        roots += [part.grad_fn for part in parts if "loss" in name]
    for node in _graph(roots):
        step.is_recomputed |= "CheckpointFunction" in node.name()
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
            step.leaves.append(leaf)


def _graph(roots: list[Any]) -> Iterator[Any]:
    seen, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node
