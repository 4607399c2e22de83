"""Fix the stock runners and code that assumes CUDA or an older torch, and log losses faster."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from mmcv.parallel import DataContainer, MMDistributedDataParallel, _functions
from mmcv.runner import BaseRunner, IterBasedRunner, epoch_based_runner, iter_based_runner
from mmdet.core.anchor.builder import ANCHOR_GENERATORS
from mmdet.models import BaseDetector
from torch import Tensor, distributed
from torch.utils.data._utils.pin_memory import pin_memory

from odet.backends.common import models, operators
from odet.backends.common.available import class_or_empty, find, replace_stock
from odet.backends.mmdet2.patches.indexing import indexing_as_expected
from odet.distributed.ranks import summed_over_ranks

PointAssigner: Any = class_or_empty("core.bbox.assigners.PointAssigner")

_DEFAULT_TO_CUDA = (
    *("apis.init_detector", "apis.init_random_seed", "core.sync_random_seed"),
    *("core.utils.generate_coordinate", "core.SyncRandomSizeHook", "models.AnchorHead"),
)

_stock_get_stream = _functions._get_stream
_stock_assign_points: Any = getattr(PointAssigner, "assign", None)
_stock_load_checkpoint = BaseRunner.load_checkpoint
_stock_parse_losses = BaseDetector._parse_losses


def install() -> None:
    _fix_device_code()
    _fix_runners()
    operators.install()
    replace_stock(BaseDetector, _parse_losses=_parse_losses)


def _fix_device_code() -> None:
    _functions._get_stream = _get_stream
    replace_stock(PointAssigner, assign=_assign_points)
    # torch removed this attribute, which MMCV reads on every forward pass under DDP.
    MMDistributedDataParallel._use_replicated_tensor_module = False
    models.install((*map(find, _DEFAULT_TO_CUDA), *ANCHOR_GENERATORS.module_dict.values()))


def _get_stream(device: int | torch.device) -> Any:
    """MMCV passes an index for every GPU batch, where torch now wants a device."""
    return _stock_get_stream(torch.device("cuda", device) if isinstance(device, int) else device)


def _assign_points(self: PointAssigner, points: Tensor, *args: Any, **kwargs: Any) -> Any:
    """It makes a range on the CPU and indexes it with a GPU's mask, which torch now refuses."""
    with torch.device(points.device):
        return _stock_assign_points(self, points, *args, **kwargs)


@contextmanager
def as_imported_with_gpu() -> Iterator[None]:
    with models.defaults_for_a_gpu(), indexing_as_expected():
        yield


def _fix_runners() -> None:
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
    """A loader's `pin_memory` skips any object that lacks this method."""
    if not self.cpu_only:
        self._data = pin_memory(self.data)
    return self


def _parse_losses(self: BaseDetector, losses: dict[str, Any]) -> tuple[Tensor, dict[str, float]]:
    """Fetch all terms from the device at once. The stock method waits for each in turn."""
    are_tensors = all(isinstance(term, Tensor | list) and _parts(term) for term in losses.values())
    if not (are_tensors and any("loss" in name for name in losses)):
        return _stock_parse_losses(self, losses)  # It raises the usual error.
    terms: dict[str, Any] = {
        name: sum(part.mean() for part in _parts(term)) for name, term in losses.items()
    }
    total: Any = sum(value for name, value in terms.items() if "loss" in name)
    terms["loss"] = total
    values = torch.stack([term.detach().to(total.device) for term in terms.values()])
    if distributed.is_initialized():
        _require_as_many_on_all_ranks(terms)
        distributed.all_reduce(values := values / distributed.get_world_size())
    logged = dict(zip(terms, values.tolist(), strict=True))
    total.is_known_finite = math.isfinite(logged["loss"])  # Spares the NaN guard a second wait.
    return total, logged


def _parts(term: Tensor | list[Tensor]) -> list[Tensor]:
    return term if isinstance(term, list) else [term]


def _require_as_many_on_all_ranks(terms: dict[str, Any]) -> None:
    """Otherwise the exchange of their values would hang."""
    if summed_over_ranks([len(terms)]) != [len(terms) * distributed.get_world_size()]:
        own = f"Rank {distributed.get_rank()} has {', '.join(terms)}."
        raise AssertionError(f"The ranks have different loss terms. {own}")
