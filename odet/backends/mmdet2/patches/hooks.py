"""Fix stock hooks that go wrong on resume or on a bucket."""

import math
from pathlib import Path
from typing import Any

from mmcv.runner import HOOKS, LoggerHook, LrUpdaterHook, TextLoggerHook
from mmcv.runner.hooks import logger, profiler

from odet.backends.common.available import class_or_empty
from odet.flags import on_odps

_stock_dump_log = TextLoggerHook._dump_log
_stock_max_memory = TextLoggerHook._get_max_memory
_stock_start_epoch = LrUpdaterHook.before_train_epoch


def install() -> None:
    for hook in (YOLOXModeSwitchHook, SyncNormHook, ProfilerHook, TensorboardLoggerHook):
        if HOOKS.get(hook.__name__) in hook.__bases__:
            HOOKS.register_module(module=hook, force=True)
    TextLoggerHook._dump_log = _dump_log
    TextLoggerHook._get_max_memory = _max_memory
    LrUpdaterHook.before_train_epoch = _start_epoch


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


class YOLOXModeSwitchHook(_CatchesUp, class_or_empty("core.hook.YOLOXModeSwitchHook")):  # type: ignore[misc]
    pass


class SyncNormHook(_CatchesUp, class_or_empty("core.hook.SyncNormHook")):  # type: ignore[misc]
    pass


class ProfilerHook(profiler.ProfilerHook):
    """In a run resumed after its last step, the stock hook never stops, and the exit crashes."""

    def before_run(self, runner: Any) -> None:
        self._is_over = (runner.epoch if self.by_epoch else runner.iter) >= self.profile_iters
        if not self._is_over:
            super().before_run(runner)

    def after_train_iter(self, runner: Any) -> None:
        if not self._is_over:
            super().after_train_iter(runner)


class TensorboardLoggerHook(logger.TensorboardLoggerHook):
    """The stock hook holds events for minutes, and shows twice the steps that a resume repeats."""

    def __init__(self, *args: Any, comment: str = "", **settings: Any) -> None:
        super().__init__(*args, **settings)
        self._comment = comment

    def before_run(self, runner: Any) -> None:
        if runner.rank != 0:
            return
        from torch.utils.tensorboard import SummaryWriter  # An optional package.

        LoggerHook.before_run(self, runner)
        folder = vars(self)["log_dir"] or Path(runner.work_dir, "tf_logs")
        self.log_dir = str(Path(folder, self._comment))
        # An epoch's metrics are logged one step past its end, and must not be purged.
        self.writer = SummaryWriter(self.log_dir, purge_step=runner.iter and runner.iter + 2)

    def log(self, runner: Any) -> None:
        super().log(runner)
        if runner.rank == 0:
            self.writer.flush()


def _start_epoch(self: LrUpdaterHook, runner: Any) -> None:
    """The stock hook fails on a warm-up that is no whole number of epochs."""
    if self.warmup_iters is None:
        self.warmup_iters = math.ceil(round(self.warmup_epochs * len(runner.data_loader), 6))
    _stock_start_epoch(self, runner)


def _max_memory(self: TextLoggerHook, runner: Any) -> int:
    """If the machine has a GPU, the stock hook asks CUDA about the model's device, even a CPU."""
    kind = getattr(getattr(runner.model, "output_device", None), "type", "cuda")
    return _stock_max_memory(self, runner) if kind == "cuda" else 0


def _dump_log(self: TextLoggerHook, log_dict: dict[str, Any], runner: Any) -> None:
    """Add the run's step to each record, since a stock one does not say when it was evaluated.

    Each record is appended to the file, which a bucket refuses. There, it needs a local mirror.
    """
    step = {"step": runner.progress.iter} if hasattr(runner, "is_mirrored") else {}
    if getattr(runner, "is_mirrored", False) or not on_odps():
        _stock_dump_log(self, log_dict | step, runner)
