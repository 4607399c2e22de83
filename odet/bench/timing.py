"""Time whatever is done with a stream of batches."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch

from odet.cluster.devices import wait_for

_LEAST_STEPS, _MOST_STEPS, _ENOUGH_SECONDS = 3, 50, 10


@dataclass(frozen=True)
class Span:
    """How many steps to drop, and to time. With `steps` None, as many as fit ten seconds."""

    warmup: int
    steps: int | None

    @classmethod
    def on(
        cls, device: torch.device, warmup: int | None, steps: int | None, compiles: bool
    ) -> Self:
        is_slow_to_start = compiles or device.type != "cpu"
        return cls((10 if is_slow_to_start else 2) if warmup is None else warmup, steps)

    @property
    def longest(self) -> int:
        return self.warmup + (self.steps or _MOST_STEPS)

    def is_over(self, steps: int, seconds: float) -> bool:
        has_enough = steps >= _LEAST_STEPS and seconds >= _ENOUGH_SECONDS
        return self.warmup + steps >= self.longest or (has_enough and self.steps is None)


class Timing:
    def __init__(self, span: Span, device: torch.device) -> None:
        self._span, self._device = span, device
        self.steps = self.pictures = 0
        self._waiting = self._seconds = 0.0

    def over(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yields batches until the span is over. A step lasts until the device has done it."""
        start = time.perf_counter()
        for number, batch in enumerate(batches):
            fetched, pictures = time.perf_counter(), _pictures_in(batch)
            yield batch
            wait_for(self._device)
            end = time.perf_counter()
            if number >= self._span.warmup:
                self.steps, self.pictures = self.steps + 1, self.pictures + pictures
                self._waiting += fetched - start
                self._seconds += end - start
                if self._span.is_over(self.steps, self._seconds):
                    return
            start = end

    @property
    def reader_cost(self) -> float:
        return self._waiting / self.steps

    @property
    def batch_cost(self) -> float:
        """The reader's is part of it."""
        return self._seconds / self.steps

    @property
    def ips(self) -> float:
        return self.pictures / self._seconds

    def to_dict(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("steps", "reader_cost", "batch_cost", "ips")}


def _pictures_in(batch: dict[str, Any]) -> int:
    metas = batch["img_metas"]
    return len((metas[0] if isinstance(metas, list) else metas).data[0])
