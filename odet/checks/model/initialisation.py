"""Whether `init_weights` draws anew what the user's constructors have set."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from mmcv import Config
from torch import nn

from odet.checks.own_code import users_classes_in
from odet.config.sections import Section
from odet.engine.model import bare_detector
from odet.engine.seeding import seed_everything
from odet.findings import Finding, some_of


def check_initialisation(cfg: Config) -> Iterator[Finding]:
    """What two seeds agree on was set on purpose."""
    classes = users_classes_in(Section.of(cfg.model))
    if not any(issubclass(cls, nn.Module) and "__init__" in vars(cls) for cls in classes):
        return
    with suppress(Exception):  # The build that follows reports it.
        twins = [_built(cfg, seed) for seed in (0, 1)]
        if not (preset := _agreed(twins)):
            return
        for twin in twins:
            twin.init_weights()
        if lost := [name for name in preset if not _agree(twins, name)]:
            yield Finding(
                "overwritten-weights",
                "warning",
                "model",
                f"{some_of(lost)} is set in __init__, and then drawn at random by init_weights().",
                "Set it in the class's own init_weights(), after super(); or make it a buffer.",
            )


def _built(cfg: Config, seed: int) -> Any:
    seed_everything(seed)
    return bare_detector(cfg)


def _agreed(twins: list[Any]) -> list[str]:
    """Without the constants that norm layers and biases start from."""
    varied = (name for name, one in twins[0].named_parameters() if (one != one.flatten()[:1]).any())
    return [name for name in varied if _agree(twins, name)]


def _agree(twins: list[Any], name: str) -> bool:
    return torch.equal(*(twin.get_parameter(name) for twin in twins))
