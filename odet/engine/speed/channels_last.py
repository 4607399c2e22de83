"""The channels-last layout, and the convolutions that must be kept out of it on a CPU.

oneDNN writes past a buffer when it computes the weight gradient of a strided 1x1 convolution in
this layout, if the channels do not fill one vector register. The process then crashes, hangs or
gets a wrong gradient. See https://github.com/uxlfoundation/oneDNN/issues/6035.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.overrides import TorchFunctionMode

from odet.engine.speed.parts import Forward, map_tensors, wrap_forward

_FLOATS_PER_REGISTER = 16  # With AVX-512. AVX2 has 8.
_CONVOLUTIONS = (torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d)


def in_channels_last(forward: Forward) -> Forward:
    """Use the layout inside one part only. Code between the parts calls `view`, which fails."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    def run(*args: Any, **kwargs: Any) -> Any:
        return map_tensors(torch.Tensor.contiguous, forward(*map_tensors(convert, args), **kwargs))

    return run


def protect_narrow_convolutions(model: nn.Module) -> None:
    """Have the layers that oneDNN mishandles compute in the default layout.

    Every model on a CPU needs this, since a `permute` in its own code also gives channels-last.
    It prevents a crash, so no setting switches it off.
    """
    for layer in model.modules():
        if (
            isinstance(layer, _ConvNd)
            and max(layer.kernel_size) == 1 < max(layer.stride)
            and min(layer.in_channels, layer.out_channels) < _FLOATS_PER_REGISTER
        ):
            wrap_forward(layer, _in_default_layout)


def _in_default_layout(forward: Forward) -> Forward:
    @torch.compiler.disable  # The compiler would choose channels-last by itself.
    def run(*args: Any, **kwargs: Any) -> Any:
        with _DefaultLayoutMode():
            return forward(*args, **kwargs)

    return run


class _DefaultLayoutMode(TorchFunctionMode):
    """Acts on the call itself, because a subclass may first compute its weight or its input."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func not in _CONVOLUTIONS:
            return func(*args, **(kwargs or {}))
        was_channels_last = False

        def to_default_layout(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal was_channels_last
            # `contiguous` would leave a 1x1 weight as it is, since it counts as both layouts.
            converted = tensor.to(memory_format=torch.contiguous_format)
            was_channels_last |= converted is not tensor
            return converted

        args, keywords = map_tensors(to_default_layout, (args, kwargs or {}))
        output = func(*args, **keywords)
        # The code that follows may call `view`, so it gets the layout that torch would give.
        return output.movedim(1, -1).contiguous().movedim(-1, 1) if was_channels_last else output
