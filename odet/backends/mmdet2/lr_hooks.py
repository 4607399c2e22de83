"""Learning rate schedules that MMCV lacks. Each starts after a warm-up that rises from 0.

Saved configs refer to these classes by name, so the names are permanent.
"""

from typing import Any

from mmcv.runner import HOOKS, LrUpdaterHook
from mmcv.utils import Registry

from odet.recipes import curves

_HOOKS = Registry("hook", parent=HOOKS, scope="odet")


class _Schedule(LrUpdaterHook):
    def __init__(self, *, by_epoch: bool = False, **warmup: Any) -> None:
        super().__init__(by_epoch=by_epoch, **warmup)
        self.warmup_ratio = warmup.get("warmup_ratio", 0)  # MMCV refuses to be given 0.

    def moment(self, runner: Any) -> tuple[float, int]:
        """A curve's `progress` and `done`. `by_epoch` rounds them down to the epoch's start."""
        step = runner.epoch * len(runner.data_loader) if self.by_epoch else runner.iter
        warmup = self.warmup_iters if self.warmup else 0
        done = runner.epoch if self.by_epoch else runner.iter
        return curves.progress_at(step, warmup, runner.max_iters), done


@_HOOKS.register_module()
class ConstantLrUpdaterHook(_Schedule):
    def get_lr(self, runner: Any, base_lr: float) -> float:
        return base_lr


@_HOOKS.register_module()
class LinearLrUpdaterHook(_Schedule):
    def get_lr(self, runner: Any, base_lr: float) -> float:
        return curves.linear(base_lr, *self.moment(runner))


@_HOOKS.register_module()
class CosineLrUpdaterHook(_Schedule):
    def __init__(self, *, num_cycles: float = 0.5, **shared: Any) -> None:
        super().__init__(**shared)
        self.num_cycles = num_cycles

    def get_lr(self, runner: Any, base_lr: float) -> float:
        return curves.cosine(base_lr, *self.moment(runner), num_cycles=self.num_cycles)


@_HOOKS.register_module()
class CosineWithRestartsLrUpdaterHook(_Schedule):
    def __init__(self, *, num_cycles: float = 1, **shared: Any) -> None:
        super().__init__(**shared)
        self.num_cycles = num_cycles

    def get_lr(self, runner: Any, base_lr: float) -> float:
        return curves.cosine_with_restarts(
            base_lr, *self.moment(runner), num_cycles=self.num_cycles
        )


@_HOOKS.register_module()
class PolynomialLrUpdaterHook(_Schedule):
    def __init__(self, *, power: float = 1, lr_end: float = 1e-7, **shared: Any) -> None:
        super().__init__(**shared)
        self.power, self.lr_end = power, lr_end

    def get_lr(self, runner: Any, base_lr: float) -> float:
        return curves.polynomial(
            base_lr, *self.moment(runner), power=self.power, lr_end=self.lr_end
        )


@_HOOKS.register_module()
class LambdaDecayLrUpdaterHook(_Schedule):
    def __init__(
        self, *, decay: float = 0.9, start: int = 1, by_epoch: bool = True, **shared: Any
    ) -> None:
        super().__init__(by_epoch=by_epoch, **shared)
        self.decay, self.start = decay, start

    def get_lr(self, runner: Any, base_lr: float) -> float:
        return curves.lambda_decay(
            base_lr, *self.moment(runner), decay=self.decay, start=self.start
        )
