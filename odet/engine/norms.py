"""Build every kind of SyncBN as plain BN, also where a class has it as its default."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from odet.framework import framework


class LocalBatchNorm(nn.BatchNorm2d):
    """BN that takes what SyncBN takes: its settings, and input of any rank."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        **synchronisation: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: torch.Tensor) -> None:
        pass


def synchronised_norms() -> dict[str, type]:
    """The registered kinds of SyncBN. MMCV's and third parties' share no base class."""
    return {
        name: layer
        for name, layer in framework().norm_layers().items()
        if re.search("sync.*(bn|norm)", name + getattr(layer, "__name__", ""), re.IGNORECASE)
    }


def unsynchronise() -> None:
    framework().norm_layers().update(dict.fromkeys(synchronised_norms(), LocalBatchNorm))


@contextmanager
def norms_restored() -> Iterator[None]:
    """Undo `unsynchronise` on the way out."""
    before = synchronised_norms()
    try:
        yield
    finally:
        framework().norm_layers().update(before)
