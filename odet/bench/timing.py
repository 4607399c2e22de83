"""Time the loader, its transforms, and any work that consumes a stream of batches."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from odet.data.built_datasets import built_transforms
from odet.distributed.devices import synchronize
from odet.engine.loader import Loader
from odet.framework import framework

_MIN_STEPS, _MAX_STEPS, _ENOUGH_SECONDS = 3, 50, 10

_OTHER_WORK = "annotations and batching"


@dataclass(frozen=True)
class StepBudget:
    warmup: int
    """How many steps to take before the timing starts."""
    steps: int | None
    """How many steps to time. None means as many as fit in ten seconds."""

    @classmethod
    def on(
        cls, device: torch.device, warmup: int | None, steps: int | None, compiles: bool
    ) -> Self:
        is_slow_to_start = compiles or device.type != "cpu"
        return cls((10 if is_slow_to_start else 2) if warmup is None else warmup, steps)

    @property
    def max_steps(self) -> int:
        return self.warmup + (self.steps or _MAX_STEPS)

    def is_spent(self, steps: int, seconds: float) -> bool:
        has_enough = steps >= _MIN_STEPS and seconds >= _ENOUGH_SECONDS
        return self.warmup + steps >= self.max_steps or (has_enough and self.steps is None)


class Timing:
    """The cost of a step, in seconds. The names are those of `bench.json`."""

    def __init__(self, budget: StepBudget, device: torch.device) -> None:
        self._budget, self._device = budget, device
        self.steps = self.images = 0
        self._waiting = self._seconds = 0.0

    def over(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yield batches until the budget is spent. A step ends when the device has finished it."""
        start = time.perf_counter()
        for number, batch in enumerate(batches):
            fetched, images = time.perf_counter(), _images_in(batch)
            yield batch
            synchronize(self._device)
            end = time.perf_counter()
            if number >= self._budget.warmup:
                self.steps, self.images = self.steps + 1, self.images + images
                self._waiting += fetched - start
                self._seconds += end - start
                if self._budget.is_spent(self.steps, self._seconds):
                    return
            start = end

    @property
    def reader_cost(self) -> float:
        """The time that a step waits for its batch."""
        return self._waiting / self.steps

    @property
    def batch_cost(self) -> float:
        """The time of a whole step, including the wait."""
        return self._seconds / self.steps

    @property
    def ips(self) -> float:
        """Images per second."""
        return self.images / self._seconds

    def to_dict(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("steps", "reader_cost", "batch_cost", "ips")}


def _images_in(batch: dict[str, Any]) -> int:
    return len(framework().batch_images(batch))


def from_the_start(loader: Loader) -> Iterator[Any]:
    loader.seek(range(len(loader)))
    return loader.fetch()


def time_loader(loader: Loader, budget: StepBudget) -> Timing:
    # Workers deliver in rounds, and the first includes their start.
    workers = max(loader.num_workers, 1)
    timing = Timing(replace(budget, warmup=max(budget.warmup, workers)), torch.device("cpu"))
    deque(timing.over(from_the_start(loader)), maxlen=0)
    loader.close()
    return timing


def time_transforms(loader: Loader, budget: StepBudget) -> dict[str, float]:
    """The seconds that each transform takes per image, in one process and in pipeline order."""
    spent = Counter[str]()
    timing = Timing(replace(budget, warmup=0), torch.device("cpu"))
    for step in range(budget.warmup):
        loader.batch_at(step)
    with ExitStack() as timers:
        for transform in built_transforms(loader.dataset):
            with suppress(TypeError):  # A plain function has no class to replace.
                timers.enter_context(_timed(transform, spent))
        deque(timing.over(map(loader.batch_at, range(budget.warmup, len(loader)))), maxlen=0)
    per_image = {name: nanoseconds / 1e9 / timing.images for name, nanoseconds in spent.items()}
    return per_image | {_OTHER_WORK: max(1 / timing.ips - sum(per_image.values()), 0)}


@contextmanager
def _timed(transform: Any, spent: Counter[str]) -> Iterator[None]:
    """Time it through a subclass. A wrapper would hide the attributes that multigrid reads."""
    kind = type(transform)

    def call(self: Any, results: Any) -> Any:
        start = time.perf_counter_ns()
        try:
            return kind.__call__(self, results)
        finally:
            spent[kind.__name__] += time.perf_counter_ns() - start

    transform.__class__ = type(kind.__name__, (kind,), {"__call__": call})
    try:
        yield
    finally:
        transform.__class__ = kind
