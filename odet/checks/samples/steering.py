"""Put the random generators where their next draws are extreme, so that rare branches are taken.

Nothing is patched: each state is one that a real run may reach.
"""

import random

import numpy as np
import torch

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
