"""A user's module may count steps itself. Such a counter must jump with the clock."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from odet.checks.own_code import is_users

_Place = tuple[nn.Module, str]
_STEPS_TO_TELL = 2


class Counters:
    def __init__(self, model: nn.Module) -> None:
        self._modules = [module for module in model.modules() if is_users(module)]
        self._rates: dict[_Place, float] = {}
        self._steps_seen = 0
        self._last_step: int | None = None

    def __bool__(self) -> bool:
        return bool(self._rates)

    @contextmanager
    def at(self, step: int) -> Iterator[None]:
        """Around a real step. A counter is what grew by one whole number in each so far."""
        if self._steps_seen >= _STEPS_TO_TELL and self._last_step is not None:
            for (module, name), rate in self._rates.items():
                skipped = int(rate) * (step - self._last_step - 1)
                setattr(module, name, getattr(module, name) + skipped)
        before = self._read()
        yield
        rates = {place: value - before.get(place, value) for place, value in self._read().items()}
        self._rates = {
            place: rate
            for place, rate in rates.items()
            if rate >= 1 and rate == int(rate)
            if self._steps_seen == 0 or self._rates.get(place) == rate
        }
        self._steps_seen, self._last_step = self._steps_seen + 1, step

    def _read(self) -> dict[_Place, float]:
        return {
            (module, name): float(value)
            for module in self._modules
            for name, value in {**vars(type(module)), **vars(module), **module._buffers}.items()
            if type(value) is int or (isinstance(value, torch.Tensor) and value.numel() == 1)
        }
