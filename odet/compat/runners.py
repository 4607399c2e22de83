"""Mend MMCV's runners: odet's derive from them, and users' scripts may use them directly."""

from types import SimpleNamespace
from typing import Any

import torch
from mmcv.parallel import DataContainer
from mmcv.runner import BaseRunner, IterBasedRunner, epoch_based_runner, iter_based_runner
from torch.utils.data._utils.pin_memory import pin_memory

_stock_load_checkpoint = BaseRunner.load_checkpoint


def install() -> None:
    # Each epoch sleeps 2 s against a loader deadlock that torch has long since fixed.
    for module in (epoch_based_runner, iter_based_runner):
        module.time = SimpleNamespace(sleep=lambda seconds: None)
    BaseRunner.load_checkpoint = _load_checkpoint
    DataContainer.pin_memory = _pinned
    if not torch.cuda.is_available():
        # The default `map_location` asks for the current CUDA device.
        IterBasedRunner.resume.__defaults__ = (True, "cpu")


def _load_checkpoint(self: BaseRunner, *args: Any, **kwargs: Any) -> Any:
    """Hide the stored config text from `resume`, which would execute it."""
    checkpoint = _stock_load_checkpoint(self, *args, **kwargs)
    checkpoint.get("meta", {}).pop("config", None)
    return checkpoint


def _pinned(self: DataContainer) -> DataContainer:
    """A loader's `pin_memory` passes over whatever lacks this method."""
    if not self.cpu_only:
        self._data = pin_memory(self.data)
    return self
