"""Put the random generators where their next draws are extreme, so that rare branches are taken.

Each state is one that a real run may reach.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmdet.datasets.pipelines import Resize

_CANDIDATES = 5000
_PLACES = 4


def steer(trial: int) -> None:
    """One of the next few draws is the lowest, or highest, of some thousands."""
    place, wants_high = divmod(trial % (2 * _PLACES), 2)
    pick = np.argmax if wants_high else np.argmin

    skipped = int(pick(np.random.RandomState(trial).random_sample(_CANDIDATES)[place:]))
    np.random.seed(trial)
    np.random.random_sample(skipped)
    # Python's generator is the same twister as NumPy's.
    state = np.random.get_state(legacy=False)["state"]
    random.setstate((3, (*state["key"].tolist(), state["pos"]), None))

    generator = torch.default_generator
    skipped = int(
        pick(torch.rand(_CANDIDATES, generator=generator.manual_seed(trial))[place:].numpy())
    )
    torch.rand(skipped, generator=generator.manual_seed(trial))


@contextmanager
def at_largest_scale(transforms: list[Any]) -> Iterator[bool]:
    """Resize draws whole numbers, which cannot be steered. Yields whether any has a choice."""
    resizes = [one for one in transforms if isinstance(one, Resize) and one.img_scale]
    choices = [(one, one.img_scale, one.ratio_range) for one in resizes]
    for resize, scales, ratios in choices:
        resize.img_scale = [max(scales, key=np.prod)]
        resize.ratio_range = ratios and (max(ratios),) * 2
    try:
        yield any(ratios or len(scales) > 1 for _, scales, ratios in choices)
    finally:
        for resize, scales, ratios in choices:
            resize.img_scale, resize.ratio_range = scales, ratios
