"""Keep a model tame whose pretrained weights a rehearsal went without."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.hooks import RemovableHandle


def fit_frozen_norms(model: nn.Module) -> list[RemovableHandle]:
    """With no statistics to divide by, activations grow with each layer, and proposals vanish."""
    parts = set(model.modules())
    # Such as a teacher, which is no child so that it stays out of checkpoints.
    hidden = [one for part in parts for one in vars(part).values() if isinstance(one, nn.Module)]
    return [
        part.register_forward_pre_hook(_fit)
        for part in parts.union(*(module.modules() for module in hidden))
        if isinstance(part, _BatchNorm) and part.track_running_stats
    ]


def _fit(norm: _BatchNorm, given: tuple[torch.Tensor, ...]) -> None:
    variance = norm.running_var
    if variance is not None and not norm.training and given[0].numel() and (variance == 1).all():
        variance.data.fill_(given[0].detach().float().square().mean().clamp(min=1))
