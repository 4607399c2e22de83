"""Mend MMCV's runners: odet's derive from them, and users' scripts may use them directly."""

from types import SimpleNamespace
from typing import Any

import torch
from mmcv.runner import BaseRunner, IterBasedRunner, epoch_based_runner, iter_based_runner

_stock_load_checkpoint = BaseRunner.load_checkpoint


def install() -> None:
    # Each epoch sleeps 2 s against a loader deadlock that torch has long since fixed.
    for module in (epoch_based_runner, iter_based_runner):
        module.time = SimpleNamespace(sleep=lambda seconds: None)
    BaseRunner.load_checkpoint = _load_checkpoint
    if not torch.cuda.is_available():
        # The default `map_location` asks for the current CUDA device.
        IterBasedRunner.resume.__defaults__ = (True, "cpu")


def _load_checkpoint(self: BaseRunner, *args: Any, **kwargs: Any) -> Any:
    """Hide the stored config text from `resume`, which would execute it."""
    checkpoint = _stock_load_checkpoint(self, *args, **kwargs)
    checkpoint.get("meta", {}).pop("config", None)
    return checkpoint
