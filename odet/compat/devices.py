"""Mend code that assumes CUDA, or the internals of an older torch."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from mmcv.parallel import MMDistributedDataParallel, _functions
from mmdet.apis import init_detector, init_random_seed
from mmdet.core import PRIOR_GENERATORS, SyncRandomSizeHook, sync_random_seed
from mmdet.core.utils import generate_coordinate
from mmdet.models import AnchorHead
from mmdet.models.roi_heads.mask_heads import fcn_mask_head

_stock_get_stream = _functions._get_stream
_stock_paste_masks = fcn_mask_head._do_paste_mask


def install() -> None:
    _functions._get_stream = _get_stream
    fcn_mask_head._do_paste_mask = _paste_masks
    # torch removed this attribute, which MMCV reads on every forward pass under DDP.
    MMDistributedDataParallel._use_replicated_tensor_module = False
    if not torch.cuda.is_available():
        functions = init_detector, init_random_seed, sync_random_seed, generate_coordinate
        classes = SyncRandomSizeHook, AnchorHead, *PRIOR_GENERATORS.module_dict.values()
        methods = (one for cls in classes for one in vars(cls).values() if inspect.isfunction(one))
        for function in (*functions, *methods):
            _default_to_cpu(function)


def _get_stream(device: int | torch.device) -> Any:
    """MMCV passes an index for every GPU batch, where torch now wants a device."""
    return _stock_get_stream(torch.device("cuda", device) if isinstance(device, int) else device)


def _default_to_cpu(function: Callable[..., Any]) -> None:
    # Changing the function object reaches every module that has already imported it.
    if function.__defaults__:
        function.__defaults__ = tuple(
            "cpu" if isinstance(value, str) and value.startswith("cuda") else value
            for value in function.__defaults__
        )


def _paste_masks(
    masks: torch.Tensor, boxes: torch.Tensor, img_h: int, img_w: int, skip_empty: bool = True
) -> Any:
    """The short cut that only a CPU takes fails on a box that lies outside the picture."""
    if skip_empty:
        near, far = (
            boxes[:, :2].clamp(min=0),
            boxes[:, 2:].minimum(boxes.new_tensor([img_w, img_h])),
        )
        skip_empty = bool((near <= far).all())
    return _stock_paste_masks(masks, boxes, img_h, img_w, skip_empty)
