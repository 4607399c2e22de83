"""Mend stock hooks that go wrong on resume or on a bucket."""

from typing import Any

from mmcv.runner import HOOKS, TextLoggerHook
from mmcv.runner.hooks import profiler
from mmdet.core import hook as stock

from odet.flags import on_odps

_stock_dump_log = TextLoggerHook._dump_log


def install() -> None:
    for hook in (YOLOXModeSwitchHook, SyncNormHook, ProfilerHook):
        HOOKS.register_module(module=hook, force=True)
    TextLoggerHook._dump_log = _dump_log


class _CatchesUp:
    """For hooks that switch at one exact epoch, which a run resumed past it never sees."""

    num_last_epochs: int
    _switched = False

    def before_train_epoch(self, runner: Any) -> None:
        switch: Any = super().before_train_epoch  # type: ignore[misc]
        switch_epoch = runner.max_epochs - self.num_last_epochs - 1
        missed = 0 <= switch_epoch < runner.epoch and not self._switched
        self._switched = 0 <= switch_epoch <= runner.epoch
        epoch = runner.epoch
        runner._epoch = switch_epoch if missed else epoch
        try:
            switch(runner)
        finally:
            runner._epoch = epoch


class YOLOXModeSwitchHook(_CatchesUp, stock.YOLOXModeSwitchHook):
    pass


class SyncNormHook(_CatchesUp, stock.SyncNormHook):
    pass


class ProfilerHook(profiler.ProfilerHook):
    """Resumed past its span, the stock hook never stops, and the process crashes as it exits."""

    def before_run(self, runner: Any) -> None:
        self._is_over = (runner.epoch if self.by_epoch else runner.iter) >= self.profile_iters
        if not self._is_over:
            super().before_run(runner)

    def after_train_iter(self, runner: Any) -> None:
        if not self._is_over:
            super().after_train_iter(runner)


def _dump_log(self: TextLoggerHook, log_dict: dict[str, Any], runner: Any) -> None:
    """The JSON log is reopened to append each record, which a bucket refuses."""
    if getattr(runner, "is_mirrored", False) or not on_odps():
        _stock_dump_log(self, log_dict, runner)
