"""What the kernels share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def precise(tensor: Tensor) -> Tensor:
    """In single precision at least: half precision cannot even hold a pixel's position."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def write_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    grad_output: Tensor,
    into: Sequence[Tensor],
) -> None:
    """A backward kernel out of a differentiable forward pass, which it repeats."""
    with torch.enable_grad():
        leaves = [precise(tensor).detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        found = torch.autograd.grad(
            output, leaves, grad_output.to(output.dtype), materialize_grads=True
        )
    for target, gradient in zip(into, found, strict=True):
        target.copy_(gradient)
