"""The learning rate curves that a recipe may choose, for the schedulers of both backends.

Each takes the rate to start from, the `progress` from the warm-up's end (0) to the run's (1), and
the count of epochs or steps that are `done`. Its keyword arguments are its options in a recipe.
"""

import math
from collections.abc import Callable, Sequence


def stepwise(
    lr: float,
    progress: float,
    done: int,
    *,
    step: int | Sequence[int],
    gamma: float = 0.1,
    min_lr: float | None = None,
) -> float:
    decays = done // step if isinstance(step, int) else sum(done >= at for at in step)
    return max(lr * gamma**decays, min_lr or 0)


def constant(lr: float, progress: float, done: int) -> float:
    return lr


def linear(lr: float, progress: float, done: int) -> float:
    return lr * (1 - progress)


def cosine(lr: float, progress: float, done: int, *, num_cycles: float = 0.5) -> float:
    return lr * (1 + math.cos(2 * math.pi * num_cycles * progress)) / 2


def cosine_with_restarts(lr: float, progress: float, done: int, *, num_cycles: float = 1) -> float:
    # Rounded, or a restart would come a step late where the product falls just short of 1.
    within_cycle = round(num_cycles * progress, 12) % 1
    return lr * (1 + math.cos(math.pi * within_cycle)) / 2


def polynomial(
    lr: float, progress: float, done: int, *, power: float = 1, lr_end: float = 1e-7
) -> float:
    end = min(lr_end, lr)  # A group's learning rate may be below `lr_end`.
    return end + (lr - end) * (1 - progress) ** power


def lambda_decay(
    lr: float, progress: float, done: int, *, decay: float = 0.9, start: int = 1
) -> float:
    return lr * decay ** max(done + 1 - start, 0)


CURVES: dict[str, Callable[..., float]] = {
    "step": stepwise,
    "linear": linear,
    "cosine": cosine,
    "cosine_with_restarts": cosine_with_restarts,
    "polynomial": polynomial,
    "constant": constant,
    "constant_with_warmup": constant,
    "lambda_decay": lambda_decay,
}

WARMUP_START = 0.001
"""The share of the rate that the zoo's warm-ups start at. The frameworks' cannot start at 0."""


def progress_at(step: int, warmup: float, steps: int) -> float:
    return max(step - warmup, 0) / max(steps - warmup, 1)
