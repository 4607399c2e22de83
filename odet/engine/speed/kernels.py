"""Apply a config's settings for speed to a built model and its optimizer."""

from typing import Any

import torch
from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from odet.config.extras import Extras
from odet.distributed.devices import computing_device
from odet.engine.speed.channels_last import in_channels_last, protect_narrow_convolutions
from odet.engine.speed.cpu_kernels import use_winograd
from odet.engine.speed.parts import Forward, parts, wrap_forward
from odet.engine.speed.precision import mix_precision


def tune(model: nn.Module, extras: Extras, device: torch.device) -> None:
    """Apply a config's CPU kernels, precision, layout and compilation, in place."""
    if computing_device(device).type == "cpu":
        protect_narrow_convolutions(model)
    if device.type == "cpu" and extras.cpu_kernels and not extras.compile:
        use_winograd(model)
    mix_precision(model, extras, device)
    for part in parts(model, dense_only=True):
        if extras.channels_last:
            wrap_forward(part, in_channels_last)
        if extras.compile:
            wrap_forward(part, _compiled_for_training)


def _compiled_for_training(forward: Forward) -> Forward:
    """An evaluation has other shapes, and is too short to be worth compiling for them."""
    compiled = torch.compile(forward)

    def run(*args: Any, **kwargs: Any) -> Any:
        return (compiled if torch.is_grad_enabled() else forward)(*args, **kwargs)

    return run


def fuse(optimizer: Optimizer) -> None:
    """Use the fused kernel of Adam or AdamW, unless the config sets `fused` or `foreach`.

    SGD is left alone, because its fused kernel fails on a weight that is unfrozen later.
    """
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
    """Leave `fused` out of a checkpoint, since an older torch would obey it and fail."""
    return state | {"param_groups": [group | {"fused": None} for group in state["param_groups"]]}


def _loaded_as_fused(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    # The fused kernel assumes that each moment has the same memory layout as its weight.
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for index, moments in state["state"].items():
        for name in moments.keys() - {"step"}:
            moments[name] = torch.empty_like(weights[index]).copy_(moments[name])
    return state | {"param_groups": [group | {"fused": True} for group in state["param_groups"]]}
