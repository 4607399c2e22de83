"""For one config of each family, carry the classes over in another order, and compare the losses.

A model whose rows have moved must have the same loss on labels that have moved with them. As a
control, it must have another one on the labels as they were.
"""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
from recipes import CLASSES, each_family, model_and_batch

from odet.seeding import seed_everything

NEW_LABELS = torch.tensor([1, 2, 0])
"""The new label of each old one."""


def loss_of(model: Any, batch: dict[str, Any], labels: torch.Tensor) -> float:
    """The loss if each label is replaced by its entry in `labels`."""
    batch = model.unpack(copy.deepcopy(batch))
    batch["gt_labels"] = [labels[own] for own in batch["gt_labels"]]
    seed_everything(0)
    with torch.no_grad():
        return float(copy.deepcopy(model).train().train_step(batch, None)["loss"])


def compare(cfg: Any, model: Any, batch: dict[str, Any]) -> str:
    from odet.engine.class_rows import carry_rows, class_axes

    count, unmoved = len(CLASSES), torch.arange(len(CLASSES))
    if not (axes := class_axes(model.module, cfg, count)):
        return "no classes"
    weights = model.module.state_dict()
    for name, tensor in weights.items():  # New weights are much the same for every class.
        if name.endswith("bias") and not name.startswith("backbone"):
            tensor += torch.rand_like(tensor) / 2
    before = loss_of(model, batch, unmoved)
    matches = {new: old for old, new in enumerate(NEW_LABELS.tolist())}
    carried = carry_rows(weights, weights, axes, matches, (count, count))
    model.module.load_state_dict(carried, strict=False)
    error, control = (abs(loss_of(model, batch, one) - before) for one in (NEW_LABELS, unmoved))
    return "same" if error < control / 100 else f"differs by {error:.1e}, control {control:.1e}"


def outcome(config: str, folder: Path) -> str:
    return compare(*model_and_batch(config, folder, side=128))


if __name__ == "__main__":
    each_family(outcome, *sys.argv[1:])
