"""Cheap tests for NaN and infinity."""

import math
from collections.abc import Iterable
from typing import Any

import torch


def is_finite(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return bool(value.isfinite().all())
    return not isinstance(value, float) or math.isfinite(value)


def with_non_finite_gradients(parameters: Iterable[torch.Tensor]) -> set[int]:
    """The ids of such parameters, for the price of one fused norm if there are none."""
    gradients = {
        id(p): grad._values() if grad.is_sparse else grad
        for p in parameters
        if (grad := p.grad) is not None
    }
    if not gradients or is_finite(torch.stack(torch._foreach_norm(list(gradients.values())))):
        return set()
    return {key for key, grad in gradients.items() if not is_finite(grad)}  # A norm can overflow.


def has_loss_scaler(runner: Any) -> bool:
    """Whether a step that overflows is skipped, as it is in half precision."""
    owners = (*runner.hooks, runner.model.module)
    held = (value for owner in owners for value in vars(owner).values())
    return any(isinstance(value, torch.amp.GradScaler) and value.is_enabled() for value in held)
