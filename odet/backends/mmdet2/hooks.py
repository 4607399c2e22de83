"""MMCV's checkpoint hook made safe, and the hooks that a rehearsal goes without."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mmcv import runner as stock
from mmcv.runner.hooks.profiler import ProfilerHook

from odet.config.components import component_class


class CheckpointHook(stock.CheckpointHook):
    """MMCV's hook, but it saves every rank's state and deletes through the runner."""

    # Users' hooks call `_save_checkpoint` from rank 0 alone, where a collective would hang.
    _is_on_all_ranks = False
    max_keep_ckpts: int

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self._kept, self.max_keep_ckpts = self.max_keep_ckpts, -1

    @classmethod
    def adopt(cls, hook: Any) -> Any:
        """Make MMCV's own hook one of these, in place. A subclass is left as it is."""
        if type(hook) is stock.CheckpointHook:
            hook.__class__, hook._kept, hook.max_keep_ckpts = cls, hook.max_keep_ckpts, -1
        return hook

    def after_train_epoch(self, runner: Any) -> None:
        self._on_all_ranks(super().after_train_epoch, runner)

    def after_train_iter(self, runner: Any) -> None:
        self._on_all_ranks(super().after_train_iter, runner)

    def _on_all_ranks(self, stage: Callable[[Any], None], runner: Any) -> None:
        self._is_on_all_ranks = True
        try:
            stage(runner)
        finally:
            self._is_on_all_ranks = False

    def _save_checkpoint(self, runner: Any) -> None:
        with runner.saving_together() if self._is_on_all_ranks else nullcontext():
            super()._save_checkpoint(runner)
            if runner.rank == 0 and self._kept > 0:
                self._delete_old(runner)

    def _delete_old(self, runner: Any) -> None:
        """MMCV counts back from this save, and so deletes nothing if that is off the interval."""
        by_epoch = self.by_epoch
        template = self.args.get("filename_tmpl", "epoch_{}.pth" if by_epoch else "iter_{}.pth")
        now = runner.epoch + 1 if by_epoch else runner.iter + 1
        if self.interval < 1 or template.format(now) == template.format(0):
            return
        # A checkpoint from the middle of an epoch does not count among the epochs' checkpoints.
        is_member = runner.is_between_epochs or not by_epoch
        earlier = range(self.interval, now, self.interval)[::-1]
        for number in earlier[self._kept - is_member :]:
            if not os.path.lexists(path := Path(self.out_dir, template.format(number))):
                break
            runner.delete_checkpoint(path)


def why_hook_cannot_be_rehearsed(settings: Mapping[str, Any]) -> str | None:
    bases = (component_class(settings, "hook") or object).__mro__
    if ProfilerHook in bases:
        return "a rehearsal may skip the step that stops it"
    # MMCV's other loggers, and their subclasses, send their records to an outside service.
    local = (stock.LoggerHook, stock.TextLoggerHook, stock.TensorboardLoggerHook)
    loggers = (base for base in bases if issubclass(base, stock.LoggerHook) and base not in local)
    if any(logger.__module__.startswith("mmcv.") for logger in loggers):
        return "it talks to a service"
    return None
