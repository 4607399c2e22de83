"""Check that the backbone and the neck take the image sizes of the real run."""

import re
from collections.abc import Iterator
from copy import deepcopy
from itertools import chain, islice
from typing import Any

import torch
from torch import nn

from odet.checks.context import Context
from odet.config.components import has_role
from odet.config.keys import keys
from odet.config.sections import flatten
from odet.config.splits import LARGEST_STRIDE, STRIDE, size_setting, sizes_of, transforms
from odet.diagnostics.findings import Finding
from odet.diagnostics.registry import Code, register_check
from odet.diagnostics.tracebacks import describe
from odet.diagnostics.user_code import has_user_code, is_user_code

Shape = tuple[int, ...]
"""Channels, height and width."""

_SHAPES_FEATURES = re.compile(
    r"model\.(backbone|neck)\.|(data\.|\w+_dataloader\.).*pipeline|.*pad_size_divisor"
)
_STRIDES = (STRIDE, 2 * STRIDE, LARGEST_STRIDE)
_MOST_SCREENED = 12
_MOST_CONFIRMED = 2


@register_check(
    stage="train",
    codes={
        "crash/image-size": Code(
            "The backbone or the neck crashes on a size that a pipeline gives, and works once that "
            "is rounded up to a multiple of its stride.",
            example="YOLOX with `img_scale=(400, 400)`.",
            fix="Choose a size that is a multiple of the stride, or set `size_divisor` in `Pad`.",
            is_fatal=True,
        )
    },
)
def check_real_image_sizes(context: Context) -> tuple[Finding, ...]:
    """Sizes are screened on the meta device, which computes nothing. Failures are confirmed."""
    model, known = context.model, context.training.model.image_shape
    parts = [getattr(model, name, None) for name in ("backbone", "neck")]
    is_users = is_user_code(model) or any(has_user_code(part) for part in parts if part is not None)
    if known is None:
        return ()
    # The zoo's networks take what its pipelines give, which is padded to their stride.
    is_unpadded = any(side % STRIDE for _, *sides in context.pipelines.shapes for side in sides)
    shaping = (key for key, _ in flatten(context.config.values) if _SHAPES_FEATURES.match(key))
    if not (is_users or (is_unpadded and any(map(context.origins.is_users, shaping)))):
        return ()
    if any(change.key.endswith(".img_size") for change in context.running_config.changes):
        context.not_tested("the backbone at the real image sizes: it was built for smaller ones")
        return ()
    try:
        _extract_features(model, known)
        on_meta = _copy_to_meta_device(model)
    except Exception as error:  # It needs more than an image, or cannot be copied.
        cause = describe(error).splitlines()[0]
        context.not_tested(f"the backbone and neck at the real image sizes: they gave {cause}")
        return ()
    failing = (one for one in _extremes_first(context.pipelines.shapes) if _fails(on_meta, one))
    for shape in islice(failing, _MOST_CONFIRMED):
        strides = (one for one in _STRIDES if not _fails(on_meta, _rounded_up(shape, one)))
        if (stride := next(strides, None)) and _fails(model, shape):
            return (_unfit_size(context, shape, stride),)
        with context.running_experiment(f"With an image of {shape[2]}x{shape[1]} pixels."):
            _extract_features(model, shape)
    return ()


def _rounded_up(shape: Shape, stride: int) -> Shape:
    return shape[0], *(-(-side // stride) * stride for side in shape[1:])


def _unfit_size(context: Context, shape: Shape, stride: int) -> Finding:
    split = "train" if shape in context.pipelines.train.shapes else "val"
    steps = transforms(context.config, split)
    scales = [step.key_of(size_setting(step)) for step in steps if sizes_of(step)]
    pads = [step.key for step in steps if has_role(step.values, "pad")]
    (_, height, width), (_, rows, columns) = shape, _rounded_up(shape, stride)
    padding = f"{pads[-1]} does not pad them enough" if pads else "no Pad follows"
    return Finding(
        "crash/image-size",
        "error",
        scales[-1] if scales else keys().dataset(split),
        f"The backbone or the neck crashes on an image of {width}x{height} pixels, and works on "
        f"one "
        f"of {columns}x{rows}.\n{keys().dataset(split)} gives such images, and {padding}.",
        f"Make `{keys().sizes[0]}` a multiple of {stride}, or use Pad with size_divisor={stride}.",
    )


@torch.no_grad()
def _extract_features(model: Any, shape: Shape) -> None:
    modes = [(module, module.training) for module in model.modules()]
    # Their casts to half precision count on the autocast that the detector's `forward` starts.
    casting = [module for module in model.modules() if getattr(module, "fp16_enabled", False)]
    try:
        model.eval()
        for module in casting:
            module.fp16_enabled = False
        model.extract_feat(torch.zeros(1, *shape, device=next(model.parameters()).device))
    finally:
        for module, is_training in modes:
            module.training = is_training
        for module in casting:
            module.fp16_enabled = True


def _fails(model: nn.Module, shape: Shape) -> bool:
    try:
        _extract_features(model, shape)
    except Exception:  # The caller reports a crash that the real model has.
        return True
    return False


def _extremes_first(shapes: set[Shape]) -> Iterator[Shape]:
    by_area = sorted(shapes, key=lambda shape: -shape[1] * shape[2])
    ends = (max(by_area, key=lambda shape: shape[axis]) for axis in (1, 2) if by_area)
    return islice(dict.fromkeys(chain(by_area[:1], ends, by_area[-1:], by_area)), _MOST_SCREENED)


def _copy_to_meta_device(model: nn.Module) -> nn.Module:
    empty: dict[int, Any] = {id(one): one.to("meta") for one in model.buffers()}
    empty |= {id(one): nn.Parameter(one.to("meta"), False) for one in model.parameters()}
    # Tensors that the last step left in attributes are part of a graph, which cannot be copied.
    held = (value for module in model.modules() for value in vars(module).values())
    empty |= {id(one): one.detach().to("meta") for one in held if torch.is_tensor(one)}
    return deepcopy(model, empty)
