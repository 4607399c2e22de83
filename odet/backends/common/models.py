"""Fix code in the models of both generations that assumes CUDA or an older torch."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from mmcv.ops import multi_scale_deform_attn
from torch import Tensor
from torch.nn import functional

from odet.backends.common import PatchedModule
from odet.backends.common.available import module_or_empty

_stock_defaults: dict[Callable[..., Any], tuple[Any, ...]] = {}


def install(default_to_cuda: Iterable[Any]) -> None:
    """`default_to_cuda` are functions and classes whose `device` argument has that default."""
    mask_head = module_or_empty("models.roi_heads.mask_heads.fcn_mask_head")
    mask_head._do_paste_mask = partial(_paste_masks, getattr(mask_head, "_do_paste_mask", None))
    # An RPN of several layers applies a ReLU in place to another's output, which torch now refuses.
    module_or_empty("models.dense_heads.rpn_head").F = PatchedModule(functional, relu=_relu)
    for found in () if torch.cuda.is_available() else default_to_cuda:
        members = vars(found).values() if isinstance(found, type) else [found]
        for function in filter(inspect.isfunction, members):
            _default_to_cpu(function)


def _default_to_cpu(function: Callable[..., Any]) -> None:
    # Changing the function object reaches every module that has already imported it.
    if function.__defaults__:
        _stock_defaults.setdefault(function, function.__defaults__)
        function.__defaults__ = tuple(
            "cpu" if isinstance(value, str) and value.startswith("cuda") else value
            for value in function.__defaults__
        )


@contextmanager
def defaults_for_a_gpu() -> Iterator[None]:
    """For a virtual GPU, which appears after the frameworks have looked for one."""
    with ExitStack() as undo:
        if hasattr(multi_scale_deform_attn, "IS_CUDA_AVAILABLE"):  # An older MMCV asks each time.
            undo.enter_context(patch.object(multi_scale_deform_attn, "IS_CUDA_AVAILABLE", True))
        for function, defaults in _stock_defaults.items():
            undo.callback(setattr, function, "__defaults__", function.__defaults__)
            function.__defaults__ = defaults
        yield


def _paste_masks(
    stock: Any, masks: Tensor, boxes: Tensor, img_h: int, img_w: int, skip_empty: bool = True
) -> Any:
    """The short cut that only a CPU takes fails on a box that lies outside the image."""
    if skip_empty:
        near = boxes[:, :2].clamp(min=0)
        far = boxes[:, 2:].minimum(boxes.new_tensor([img_w, img_h]))
        skip_empty = bool((near <= far).all())
    return stock(masks, boxes, img_h, img_w, skip_empty)


def _relu(values: Tensor, inplace: bool = False) -> Tensor:
    """In place only after a convolution, whose backward pass does not need its output."""
    follows_convolution = values.grad_fn is None or "Convolution" in values.grad_fn.name()
    return functional.relu(values, inplace and follows_convolution)
