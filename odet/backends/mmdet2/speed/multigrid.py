"""Multigrid training (Wu et al., CVPR 2020): smaller images in larger batches, in cycles.

A step with `n` times the images has `1/n` of the area in each, so all steps cost the same, and
fewer of them cover the data. Everything follows from the step's number, so resuming needs no state.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from mmcv.runner import Hook, Priority
from torch.nn.modules.batchnorm import _BatchNorm

from odet.config.extras import SECTION
from odet.config.sections import Section
from odet.config.settings import runner_settings
from odet.config.splits import longest_side, scale_pipeline
from odet.data.built_datasets import built_transforms
from odet.diagnostics.findings import OdetError
from odet.engine.speed.parts import Forward, parts, wrap_forward

_LONG = (2, 1)
"""The long cycle's batch factors. Each lasts an equal share of a learning rate stage."""
_SHORT = (4, 2, 1)
"""The short cycle's batch factors, one for each step. The larger of the two factors applies."""
_CYCLING_SHARE = 0.75
"""The share of the run that cycles, if the learning rate has no stages."""
_COVERAGE = 1.25
"""How many images the run sees, for each one that it would without multigrid."""


@dataclass(frozen=True)
class Cycles:
    """The multigrid schedule of a run."""

    epochs: int
    stage_ends: tuple[float, ...]
    """Where the learning rate drops, as shares of the run. The last stage is at full size."""

    @classmethod
    def of(cls, root: Section) -> Self:
        epochs, lr_config = runner_settings(root).get("max_epochs"), root.get("lr_config", {})
        drops = lr_config.get("step") or ()
        if epochs is None or (drops and not lr_config.get("by_epoch", True)):
            message = "Multigrid shortens epochs, but this schedule counts steps."
            raise _unsupported(message, "Count in epochs")
        if root.get("model").get("input_size"):
            message = "Multigrid resizes the images, but this model sets its own input_size."
            raise _unsupported(message, "Choose another model")
        if longest_side(root) is None:
            message = "Multigrid resizes the images, but no training transform has an img_scale."
            raise _unsupported(message, "Add a Resize")
        drops = range(drops, epochs, drops) if isinstance(drops, int) else drops
        ends = tuple(drop / epochs for drop in sorted(drops) if 0 < drop < epochs)
        return cls(epochs, ends or (_CYCLING_SHARE,))

    def steps_per_epoch(self, plain_steps: int) -> int:
        cycling = np.maximum.outer(_LONG, _SHORT).mean()
        mean = cycling * self.stage_ends[-1] + 1 - self.stage_ends[-1]
        return max(round(plain_steps * _COVERAGE / mean), 1)

    def at(self, step: int, steps_per_epoch: int) -> "Grid":
        long, batch, done = _factors(self.stage_ends, self.epochs * steps_per_epoch)
        if step < len(long):
            return Grid(int(long[step]), int(batch[step]), int(done[step] - batch[step]))
        return Grid(1, 1, int(done[-1]) + step - len(long))


@dataclass(frozen=True)
class Grid:
    """The batch of one step."""

    long_factor: int
    batch_factor: int
    batches_before: int
    """How many plain batches the earlier steps have taken."""


@lru_cache(maxsize=2)
def _factors(ends: tuple[float, ...], steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    long, batch = np.ones((2, steps), np.int8)
    bounds = [round(share * steps) for share in (0, *ends)]
    for start, end in pairwise(bounds):
        for factor, span in zip(_LONG, np.array_split(long[start:end], len(_LONG)), strict=True):
            span[:] = factor
    batch[: bounds[-1]] = np.resize(_SHORT, bounds[-1])
    batch = np.maximum(long, batch)
    return long, batch, batch.cumsum(dtype=np.int64)


def _unsupported(message: str, remedy: str) -> OdetError:
    remedy = f"{remedy}, or switch multigrid off."
    return OdetError(message, code="bad-config", where=f"{SECTION}.multigrid", remedy=remedy)


@contextmanager
def downscaled(dataset: Any, batch_factor: int) -> Iterator[None]:
    """Scale down the sizes in the built transforms for one sample. Hooks may have changed them."""
    steps = [Section(vars(step)) for step in _with_nested(built_transforms(dataset))]
    scale_pipeline(steps, batch_factor**-0.5)
    try:
        yield
    finally:
        for step in reversed(steps):
            step.values.update({change.key: change.before for change in step.changes})


def _with_nested(steps: Iterable[Any]) -> Iterator[Any]:
    for step in (step for step in steps if hasattr(step, "__dict__")):
        yield step
        inner = getattr(step, "transforms", None)
        yield from _with_nested(inner if isinstance(inner, list) else ())


class MultigridHook(Hook):
    """Scales the learning rate with the long cycle's batch. BN still sees plain batches."""

    def __init__(self) -> None:
        self.factor = 1
        self._unscaled: list[tuple[dict[str, Any], float]] = []

    def register(self, runner: Any) -> None:
        """The runner must also have a hook that sets the learning rate."""
        runner.register_hook(_RestoreHook(self), Priority.HIGHEST)
        runner.register_hook(self, Priority.LOWEST)
        for part in parts(runner.model.module, dense_only=True):
            for norm in (layer for layer in part.modules() if isinstance(layer, _BatchNorm)):
                wrap_forward(norm, partial(_in_chunks, self))

    def before_train_iter(self, runner: Any) -> None:
        self.factor = runner.train_loader.grid_at(runner.iter).long_factor
        for group in (group for one in runner.optimizers.values() for group in one.param_groups):
            self._unscaled.append((group, group["lr"]))
            # Adaptive optimizers follow the square root of the batch size (Malladi et al., 2022).
            group["lr"] *= self.factor ** (0.5 if "eps" in group else 1)

    def restore_learning_rates(self) -> None:
        while self._unscaled:
            group, learning_rate = self._unscaled.pop()
            group["lr"] = learning_rate


class _RestoreHook(Hook):
    """Undoes the scaling before the schedule's hook sets the next step's learning rate."""

    def __init__(self, multigrid: MultigridHook) -> None:
        self._multigrid = multigrid

    def before_train_iter(self, runner: Any) -> None:
        self._multigrid.restore_learning_rates()

    before_train_epoch = before_train_iter


def _in_chunks(multigrid: MultigridHook, forward: Forward) -> Forward:
    def run(norm: _BatchNorm, values: torch.Tensor) -> torch.Tensor:
        if not norm.training or multigrid.factor == 1:
            return forward(norm, values)
        return torch.cat([forward(norm, chunk) for chunk in values.chunk(multigrid.factor)])

    return run
