"""Have torch compute the same model with faster kernels."""

from typing import Any

import torch
from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from odet.config.extras import Extras
from odet.engine.speed.parts import Forward, map_tensors, parts, wrap_forward
from odet.engine.speed.precision import mix_precision


def tune(model: nn.Module, extras: Extras, device: torch.device) -> None:
    """Apply a config's precision, layout and compilation."""
    if device.type == "cpu" and torch.backends.mkldnn.is_available() and not extras.compile:
        for pool in (layer for layer in model.modules() if type(layer) is nn.MaxPool2d):
            if pool.dilation == 1 and not (pool.ceil_mode or pool.return_indices):
                wrap_forward(pool, _pooling_with_onednn)
    mix_precision(model, extras, device)
    for part in parts(model, steady_only=True):
        if extras.channels_last:
            wrap_forward(part, _channels_last)
        if extras.compile:
            wrap_forward(part, _compiled_for_training)


def _pooling_with_onednn(forward: Forward) -> Forward:
    """In a frozen stem, and in inference. torch's own CPU kernel takes five times as long."""

    def run(pool: nn.MaxPool2d, maps: torch.Tensor) -> torch.Tensor:
        is_plain = maps.dtype == torch.float32 and maps.ndim == 4 and maps.is_contiguous()
        if maps.requires_grad or not (is_plain and maps.numel()) or torch.jit.is_tracing():  # type: ignore[attr-defined]
            return forward(pool, maps)
        return forward(pool, maps.to_mkldnn()).to_dense()

    return run


def _channels_last(forward: Forward) -> Forward:
    """Only maps inside a part: code between the parts calls `view`, which would fail on them."""

    def turn(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    def run(*args: Any, **kwargs: Any) -> Any:
        return map_tensors(torch.Tensor.contiguous, forward(*map_tensors(turn, args), **kwargs))

    return run


def _compiled_for_training(forward: Forward) -> Forward:
    """An evaluation has other shapes, and is over before their compilation would pay."""
    compiled = torch.compile(forward)

    def run(*args: Any, **kwargs: Any) -> Any:
        return (compiled if torch.is_grad_enabled() else forward)(*args, **kwargs)

    return run


def fuse(optimizer: Optimizer) -> None:
    """Where the config leaves the choice open. Fused SGD fails on a weight that thaws later."""
    if type(optimizer) not in (Adam, AdamW):
        return
    groups = optimizer.param_groups
    is_open = all(group["foreach"] is None and group["fused"] is None for group in groups)
    weights = [weight for group in groups for weight in group["params"]]
    if is_open and all((one.is_cpu or one.is_cuda) and one.is_floating_point() for one in weights):
        for group in groups:
            group["fused"] = True
        optimizer.register_state_dict_post_hook(_saved_as_unfused)
        optimizer.register_load_state_dict_pre_hook(_loaded_as_fused)


def _saved_as_unfused(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """An older torch would obey the setting, and fail."""
    return state | {"param_groups": [group | {"fused": None} for group in state["param_groups"]]}


def _loaded_as_fused(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    # The fused kernel walks through memory, and takes each moment to lie as its weight does.
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for index, moments in state["state"].items():
        for name in moments.keys() - {"step"}:
            moments[name] = torch.empty_like(weights[index]).copy_(moments[name])
    return state | {"param_groups": [group | {"fused": True} for group in state["param_groups"]]}
