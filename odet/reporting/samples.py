"""Choose a few pictures that stand for a split."""

import random
from collections.abc import Callable

import numpy as np

from odet.checks.data.subject import Subject
from odet.data.annotations import Picture

_CANDIDATES = 50


def choose_samples(
    subject: Subject, count: int, can_show: Callable[[Picture], bool]
) -> list[Picture]:
    """One for each class not yet seen, the commonest first, then any. The same every time."""
    pictures, rng = subject.pictures, random.Random(0)
    chosen: list[int] = []

    def best_first(indices: np.ndarray) -> list[int]:
        places = rng.sample(range(len(indices)), min(len(indices), _CANDIDATES))
        return sorted(indices[places].tolist(), key=lambda index: not can_show(pictures[index]))

    unseen = np.bincount(subject.labels)
    while len(chosen) < count and unseen.any():
        chosen.append(best_first(subject.owners[subject.labels == unseen.argmax()])[0])
        unseen[subject.labels[subject.owners == chosen[-1]]] = 0
    chosen += [index for index in best_first(np.arange(len(pictures))) if index not in chosen]
    return [pictures[index] for index in chosen[:count]]
