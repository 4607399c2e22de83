"""Whether the user's hooks and modules keep more and more with every step."""

from collections import Counter, deque
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import nn

from odet.checks.model.steps import graph_of
from odet.checks.own_code import is_users, place_of
from odet.engine.hooks import EngineHook
from odet.findings import Finding

_LOOKS = 2
_LARGE = 256
_MOST_HOOKS = 8


class Leaks(EngineHook):
    """Looks after each of the first steps, which are real, and at the end."""

    def __init__(self, runner: Any) -> None:
        self._owners = [one for one in (*runner.hooks, *runner.model.modules()) if is_users(one)]
        self._looks: list[dict[tuple[int, str], tuple[int, int]]] = []
        self._modules = list(runner.model.modules())

    def after_train_iter(self, runner: Any) -> None:
        if len(self._looks) < _LOOKS:
            self._looks.append(self._look())

    def findings(self) -> Iterator[Finding]:
        yield from (*self._kept_tensors(), *self._buffers_with_graphs(), *self._piled_up_hooks())

    def _buffers_with_graphs(self) -> Iterator[Finding]:
        for owner in self._owners:
            for name, buffer in getattr(owner, "_buffers", {}).items():
                if buffer is not None and buffer.grad_fn is not None:
                    message = f"The buffer {type(owner).__name__}.{name} keeps its step's graph."
                    remedy = "Detach what goes into it."
                    yield Finding("memory-leak", "warning", place_of(owner), message, remedy)

    def _piled_up_hooks(self) -> Iterator[Finding]:
        tables = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
        for module, table in product(self._modules, tables):
            names = Counter(getattr(f, "__qualname__", "") for f in vars(module)[table].values())
            for name, count in names.items():
                if count > _MOST_HOOKS:
                    message = f"{name} ends up {count:,} times a hook of {type(module).__name__}."
                    remedy = "Register it once, or remove() its handle each time."
                    yield Finding("memory-leak", "warning", "model", message, remedy)

    def _kept_tensors(self) -> Iterator[Finding]:
        if len(self._looks) < _LOOKS:
            return
        first, second = self._looks
        for place, (_, large) in self._look().items():
            before, after = first.get(place, (0, 0)), second.get(place, (0, 0))
            # A graph is a leak even if it is let go with each epoch.
            keeps_graphs = after[0] > 1.5 * before[0] > 0
            if keeps_graphs or 0 < before[1] < after[1] < large:
                owner, name = self._owners[place[0]], place[1]
                kept = "tensors with their graphs" if keeps_graphs else "tensors"
                message = f"{type(owner).__name__}.{name} keeps more {kept} with every step."
                remedy = "Keep numbers, with .item(); or detach them, and keep only a few."
                yield Finding("memory-leak", "warning", place_of(owner), message, remedy)

    def _look(self) -> dict[tuple[int, str], tuple[int, int]]:
        """For each attribute: the nodes of the graphs that it keeps, and its large tensors."""
        sizes = {}
        for number, owner in enumerate(self._owners):
            for name, value in vars(owner).items():
                tensors = list(_tensors(value, depth=3))
                nodes = sum(1 for _ in graph_of([tensor.grad_fn for tensor in tensors]))
                sizes[number, name] = nodes, sum(tensor.numel() >= _LARGE for tensor in tensors)
        return sizes


def _tensors(value: Any, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
        yield value
    elif (
        depth
        and isinstance(value, dict | list | tuple | deque)
        and not getattr(value, "maxlen", None)
    ):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item, depth - 1)
