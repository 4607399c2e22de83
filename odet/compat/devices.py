"""Mend code that assumes CUDA, or the internals of an older torch."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from mmcv.parallel import MMDistributedDataParallel, _functions
from mmdet.apis import init_detector, init_random_seed
from mmdet.core import SyncRandomSizeHook, sync_random_seed

_stock_get_stream = _functions._get_stream


def install() -> None:
    _functions._get_stream = _get_stream
    # torch removed this attribute, which MMCV reads on every forward pass under DDP.
    MMDistributedDataParallel._use_replicated_tensor_module = False
    if not torch.cuda.is_available():
        assume_cuda = (
            init_detector,
            init_random_seed,
            sync_random_seed,
            SyncRandomSizeHook.__init__,
        )
        for function in assume_cuda:
            _default_to_cpu(function)


def _get_stream(device: int | torch.device) -> Any:
    """MMCV passes an index for every GPU batch, where torch now wants a device."""
    return _stock_get_stream(torch.device("cuda", device) if isinstance(device, int) else device)


def _default_to_cpu(function: Callable[..., Any]) -> None:
    # Changing the function object reaches every module that has already imported it.
    function.__defaults__ = tuple(
        "cpu" if name == "device" else parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is not parameter.empty
    )
