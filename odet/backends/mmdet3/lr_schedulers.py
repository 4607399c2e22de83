"""Learning rate schedulers that MMEngine lacks. Both move at every step.

Saved configs refer to these classes by name, so the names are permanent.
"""

import math
from typing import Any, Self

from mmengine.optim import _ParamScheduler
from mmengine.registry import PARAM_SCHEDULERS, Registry

from odet.recipes.curves import CURVES, WARMUP_START, progress_at

_SCHEDULERS = Registry("parameter scheduler", parent=PARAM_SCHEDULERS, scope="odet")


@_SCHEDULERS.register_module()
class CurveLR(_ParamScheduler):
    """One of a recipe's curves, with its linear warm-up. It replaces the rate at each step."""

    def __init__(
        self,
        optimizer: Any,
        *,
        curve: str,
        end: int,
        options: dict[str, Any] | None = None,
        warmup_steps: float = 0,
        warmup_start: float = 0,
        steps_per_move: int = 1,
        by_epoch: bool = False,
    ) -> None:
        self.curve, self.options, self.steps_per_move = curve, dict(options or {}), steps_per_move
        self.warmup_steps, self.warmup_start = warmup_steps, warmup_start
        super().__init__(optimizer, "lr", end=end, by_epoch=by_epoch)

    @classmethod
    def build_iter_from_epoch(
        cls,
        *,
        end: int,
        epoch_length: int,
        warmup_epochs: float = 0,
        moves_by_epoch: bool = False,
        **settings: Any,
    ) -> Self:
        """For `convert_to_iter_based`. Only then does MMEngine tell an epoch's length."""
        settings.setdefault("warmup_steps", warmup_epochs * epoch_length)
        settings.update(by_epoch=False, steps_per_move=epoch_length if moves_by_epoch else 1)
        return cls(end=end * epoch_length, **settings)

    def _get_value(self) -> list[float]:
        done, warmed = self.last_step // self.steps_per_move, 1.0
        progress = progress_at(done * self.steps_per_move, self.warmup_steps, self.end)
        if self.last_step < self.warmup_steps:
            warmed = _risen(self.warmup_start, self.last_step / self.warmup_steps)
        curve = CURVES[self.curve]
        return [warmed * curve(lr, progress, done, **self.options) for lr in self.base_values]


@_SCHEDULERS.register_module()
class WarmupLR(_ParamScheduler):
    """A warm-up for any share of an epoch, which multiplies what the other schedulers give.

    MMEngine's `LinearLR` fails, or never rises, if that share comes to fewer than two steps.
    """

    def __init__(
        self,
        optimizer: Any,
        *,
        end: float,
        start_factor: float = WARMUP_START,
        power: float = 1,
        by_epoch: bool = False,
    ) -> None:
        self.length, self.start_factor, self.power = end, start_factor, power
        super().__init__(optimizer, "lr", end=math.ceil(end) + 1, by_epoch=by_epoch)

    @classmethod
    def build_iter_from_epoch(cls, *, end: float, epoch_length: int, **settings: Any) -> Self:
        return cls(end=end * epoch_length, **settings | {"by_epoch": False})

    def _factor(self, step: int) -> float:
        if not 0 <= step < self.length:
            return 1
        return _risen(self.start_factor, (step / self.length) ** self.power)

    def _get_value(self) -> list[float]:
        change = self._factor(self.last_step) / self._factor(self.last_step - 1)
        return [group["lr"] * change for group in self.optimizer.param_groups]


def _risen(start: float, share: float) -> float:
    return start + (1 - start) * share
