"""MMCV's checkpoint hook, saving the state of every rank and announcing what it deletes."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mmcv import runner as stock


class CheckpointHook(stock.CheckpointHook):
    # Users' hooks call `_save_checkpoint` from rank 0 alone, where a collective would hang.
    _is_on_all_ranks = False
    max_keep_ckpts: int

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self._kept, self.max_keep_ckpts = self.max_keep_ckpts, -1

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
        """MMCV counts back from this save, so after one that is off the interval it keeps all."""
        by_epoch = self.by_epoch
        template = self.args.get("filename_tmpl", "epoch_{}.pth" if by_epoch else "iter_{}.pth")
        now = runner.epoch + 1 if by_epoch else runner.iter + 1
        if self.interval < 1 or template.format(now) == template.format(0):
            return
        # A save out of turn, inside an epoch, is no member of an epoch's series.
        is_member = runner.is_between_epochs or not by_epoch
        earlier = range(self.interval, now, self.interval)[::-1]
        for number in earlier[self._kept - is_member :]:
            if not os.path.lexists(path := Path(self.out_dir, template.format(number))):
                break
            runner.delete_checkpoint(path)
