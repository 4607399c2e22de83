"""Time the training loader by itself."""

import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from odet.bench.timing import Span, Timing
from odet.engine.datasets import built_transforms
from odet.engine.loader import Loader

REST = "annotations and batching"


def from_the_start(loader: Loader) -> Iterator[Any]:
    loader.seek(range(len(loader)))
    return loader.fetch()


def time_loader(loader: Loader, span: Span) -> Timing:
    # Workers deliver in rounds, and the first includes their start.
    workers = max(loader.num_workers, 1)
    timing = Timing(replace(span, warmup=max(span.warmup, workers)), torch.device("cpu"))
    deque(timing.over(from_the_start(loader)), maxlen=0)
    loader.close()
    return timing


def time_transforms(loader: Loader, span: Span) -> dict[str, float]:
    """Seconds a picture in one process, by the transforms' names, in running order."""
    spent = Counter[str]()
    timing = Timing(replace(span, warmup=0), torch.device("cpu"))
    for step in range(span.warmup):
        loader.batch_at(step)
    with ExitStack() as timers:
        for step in built_transforms(loader.dataset):
            with suppress(TypeError):  # A plain function counts among the rest.
                timers.enter_context(_timed(step, spent))
        deque(timing.over(map(loader.batch_at, range(span.warmup, len(loader)))), maxlen=0)
    each = {name: nanoseconds / 1e9 / timing.pictures for name, nanoseconds in spent.items()}
    return each | {REST: max(1 / timing.ips - sum(each.values()), 0)}


@contextmanager
def _timed(step: Any, spent: Counter[str]) -> Iterator[None]:
    """As a subclass, since wrappers and multigrid read the transform's own attributes."""
    kind = type(step)

    def call(self: Any, results: Any) -> Any:
        start = time.perf_counter_ns()
        try:
            return kind.__call__(self, results)
        finally:
            spent[kind.__name__] += time.perf_counter_ns() - start

    step.__class__ = type(kind.__name__, (kind,), {"__call__": call})
    try:
        yield
    finally:
        step.__class__ = kind
