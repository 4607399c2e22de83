"""Mixed precision on any device. Weights, losses and boxes stay in single precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from odet.config.components import role_classes
from odet.config.extras import SECTION, Extras, extras_of
from odet.config.sections import Section
from odet.diagnostics.findings import OdetError
from odet.engine.speed.parts import Forward, map_tensors, named_modules, parts, wrap_forward
from odet.framework import framework

_HALVES = (torch.bfloat16, torch.float16)


def half_type(extras: Extras, device: torch.device) -> torch.dtype | None:
    """The type to compute in. The default is bf16 if the device has it, as it needs no scale."""
    if not extras.uses_amp:
        return None
    if extras.amp_dtype == "bf16" and extras.amp_loss_scale:
        raise bad_setting(
            "amp_loss_scale", "bf16 takes no loss scale.", "Remove it, or choose fp16."
        )
    if extras.amp_dtype or extras.amp_loss_scale:
        return torch.bfloat16 if extras.amp_dtype == "bf16" else torch.float16
    is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_native or device.type == "cpu" else torch.float16


def uses_fp16(root: Section, device: torch.device) -> bool:
    return framework().asks_for_fp16(root) or half_type(extras_of(root), device) == torch.float16


def cpu_has_bf16() -> bool:
    """Without bf16 instructions, torch falls back to loops that are many times slower than fp32."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def mix_precision(model: nn.Module, extras: Extras, device: torch.device) -> None:
    kept = named_modules(model, extras.amp_keep_fp32, "amp_keep_fp32")
    if (half := half_type(extras, device)) is None:
        return
    # It adds offsets to positions in the image, which half precision cannot tell apart.
    attention = role_classes("deformable attention")
    kept |= {part for part in model.modules() if isinstance(part, attention)}
    in_fp32 = {inner for module in kept for inner in module.modules()}
    for part in set(parts(model)) - in_fp32:
        if extras.amp_level == "O2":
            layers = {layer for layer in part.modules() if not isinstance(layer, _BatchNorm)}
            layers -= in_fp32
            for layer in (layer for layer in layers if list(layer.parameters(recurse=False))):
                wrap_forward(layer, partial(_all_in_half, half, _inner_names(layer, layers)))
        else:
            wrap_forward(part, partial(_autocast, half, device))
        wrap_forward(part, _giving_fp32)
    for module in kept:
        wrap_forward(module, partial(_in_fp32, device))


def _inner_names(layer: nn.Module, among: set[nn.Module]) -> list[str]:
    """The names of a layer and its children, since attention reads their weights directly."""
    return [name for name, inner in layer.named_modules() if inner in among]


def _autocast(half: torch.dtype, device: torch.device, forward: Forward) -> Forward:
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device.type, half):
            return forward(*args, **kwargs)

    return run


def _all_in_half(half: torch.dtype, names: list[str], forward: Forward) -> Forward:
    def halve(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(half) if tensor.dtype == torch.float32 else tensor

    def run(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _weights_as(halve, [layer.get_submodule(name) for name in names]):
            return forward(layer, *map_tensors(halve, args), **map_tensors(halve, kwargs))

    return run


@contextmanager
def _weights_as(change: Any, layers: list[nn.Module]) -> Iterator[None]:
    """Swap in converted copies of the weights. Gradients flow through them to the real ones."""
    real = [dict(layer._parameters) for layer in layers]
    for layer in layers:
        layer._parameters.update(map_tensors(change, layer._parameters))
    try:
        yield
    finally:
        for layer, weights in zip(layers, real, strict=True):
            layer._parameters.update(weights)


def _to_fp32(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype in _HALVES else tensor, value)


def _giving_fp32(forward: Forward) -> Forward:
    return lambda *args, **kwargs: _to_fp32(forward(*args, **kwargs))


def _in_fp32(device: torch.device, forward: Forward) -> Forward:
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device.type, enabled=False):
            return forward(*_to_fp32(args), **_to_fp32(kwargs))

    return run


def bad_setting(name: str, message: str, remedy: str) -> OdetError:
    return OdetError(message, code="bad-config", where=f"{SECTION}.{name}", remedy=remedy)
