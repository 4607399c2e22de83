"""MMCV's checkpoint hook, saving the state of every rank."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from mmcv import runner as stock


class CheckpointHook(stock.CheckpointHook):
    # Users' hooks call `_save_checkpoint` from rank 0 alone, where a collective would hang.
    _is_on_all_ranks = False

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
