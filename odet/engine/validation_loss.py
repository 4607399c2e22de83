"""The training loss, on the validation pictures."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from odet.engine.loader import Loader
from odet.engine.model import OnDevice
from odet.engine.seeding import derive_seed, seed_everything

VAL_LOSS = "val_loss"


@torch.no_grad()
def validation_loss(model: OnDevice, loader: Loader, after_batch: Callable[[], None]) -> float:
    """Each call draws the same augmentations and samples, so that only the weights differ."""
    double: Any = _double_of(model.module)
    seed_everything(derive_seed(VAL_LOSS))
    total, pictures = 0.0, 0
    for batch in loader:
        outputs = double.val_step(model.unpack(batch), None)  # It averages over the ranks.
        logged = outputs["log_vars"]
        total += float(logged.get("loss_val", logged.get("loss"))) * outputs["num_samples"]
        pictures += outputs["num_samples"]
        after_batch()
    return total / pictures


def _double_of(model: nn.Module) -> nn.Module:
    """With the same weights, but its own counters and statistics, which computing a loss moves."""
    held = (value for module in model.modules() for value in vars(module).values())
    shared = [*model.parameters(), *filter(torch.is_tensor, held)]
    double = deepcopy(model, {id(tensor): tensor for tensor in shared})
    for module in double.modules():
        # Not `eval()`: some heads then give their outputs in other units than their loss takes.
        is_noisy = "Drop" in type(module).__name__ or isinstance(module, nn.MultiheadAttention)
        module.training = not (is_noisy or isinstance(module, _NormBase))
    return double
