"""Give one of the user's transforms made-up pictures, and judge what it does to them."""

import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any, Literal

import numpy as np
import torch

from odet.checks.samples import marker
from odet.checks.samples.steering import steer
from odet.checks.samples.view import View

Transform = Callable[[Any], Any]
Flaw = tuple[str, str]
"""What the transform does, and the remedy."""

_TRIALS = 24
_GENERATORS = (np.random.RandomState, np.random.Generator, random.Random)


def flaws_of(transform: Transform, sample: Any) -> Iterator[Flaw]:
    for experiment in (_leaves_boxes_behind, _mixes_labels_up, _wraps_around):
        flaws = (experiment(transform, sample, trial) for trial in range(_TRIALS))
        if flaw := next(filter(None, flaws), None):
            yield flaw
    if _reseeds(transform, sample):
        fault = "seeds a global generator, so that all that follows draws the same each time"
        yield fault, "Do not seed: odet does, for each sample."
    if own := [name for name, value in vars(transform).items() if isinstance(value, _GENERATORS)]:
        fault = f"draws from its own generator, {own[0]}, which each worker copies in each epoch"
        yield fault, "Draw from np.random, which odet seeds for each sample."


def lent_arrays(transform: Transform, sample: Any, overwritten: set[str]) -> Iterator[Flaw]:
    """`overwritten` are the keys of arrays that later transforms change in place."""
    for key in sorted(overwritten):
        with suppress(Exception):  # It may reject the sample this time.
            if np.may_share_memory(*(transform(deepcopy(sample))[key] for _ in range(2))):
                fault = f"hands on the {key} that it keeps, and later transforms write into it"
                yield fault, "Hand on a copy, or the changes pile up with each epoch."


def effect_on_pixels(transform: Transform, sample: Any) -> Literal["random", "steady"] | None:
    """How it changes the values of a picture. None if it does not, or only moves them."""
    given = View.of(sample).pixels
    attempts = (_attempt(transform, sample, trial).pixels for trial in range(_TRIALS))
    results = [result for result in attempts if result is not None]
    if given is None or len(results) < _TRIALS:
        return None
    if not all(np.array_equal(results[0], result) for result in results[1:]):
        return "random"
    if np.shape(results[0]) != given.shape:
        return None
    before, after = (
        np.atleast_3d(one).mean(axis=(0, 1), dtype=float) for one in (given, results[0])
    )
    return None if np.allclose(before, after, rtol=0.01, atol=0.01) else "steady"


def _attempt(transform: Transform, sample: Any, trial: int) -> View:
    given = deepcopy(sample)
    steer(trial)
    try:
        return View.of(transform(given))
    except Exception:
        return View.of(None)  # It may rightly refuse such a picture.


def _leaves_boxes_behind(transform: Transform, sample: Any, trial: int) -> Flaw | None:
    if (painted := marker.marked(sample)) is None:
        return None
    if text := marker.misplacement(View.of(painted), _attempt(transform, painted, trial)):
        return f"hands on {text}", "Move the boxes with the picture; in testing, scale_factor."
    return None


def _mixes_labels_up(transform: Transform, sample: Any, trial: int) -> Flaw | None:
    before, after = View.of(sample), _attempt(transform, sample, trial)
    old, new = _labelled_boxes(before), _labelled_boxes(after)
    boxes = [box for box, _ in new]
    # Only where the boxes were reordered or thinned: the labels alone may be mapped on purpose.
    is_reordered = boxes != [box for box, _ in old] and set(boxes) <= dict(old).keys()
    if (
        is_reordered
        and not set(new) <= set(old)
        and {label for _, label in new} <= set(dict(old).values())
    ):
        return "gives boxes the labels of others", "Index gt_labels as gt_bboxes is indexed."
    return None


def _labelled_boxes(view: View) -> list[tuple[bytes, int]]:
    if view.labels is None or view.labels.shape != (len(view.corners),):
        return []
    return [
        (box.tobytes(), label)
        for box, label in zip(view.corners, view.labels.tolist(), strict=True)
    ]


def _wraps_around(transform: Transform, sample: Any, trial: int) -> Flaw | None:
    """Flat pictures come out in the order of their greys, unless 8 bits overflow."""
    pixels = View.of(sample).pixels
    if pixels is None or pixels.dtype != np.uint8:
        return None
    levels = []
    for grey in (2, 6, 126, 130, 249, 253):
        result = _attempt(transform, sample | {"img": np.full_like(pixels, grey)}, trial).thinned
        levels.append(float(np.median(result)) if result.size else np.nan)
    dark, middle, bright = np.reshape(levels, (3, 2))
    is_rising = all(low < high for low, high in (dark, middle, bright))  # Unlike an inversion.
    if is_rising and (dark[0] > middle[1] or middle[0] > bright[1] or dark[0] > bright[1]):
        fault = f"turns the greys 2, 126 and 249 into {dark[0]:g}, {middle[0]:g} and {bright[0]:g}"
        return fault, "8 bits overflow. Compute in floats, and clip to 0..255 before casting."
    return None


def _reseeds(transform: Transform, sample: Any) -> bool:
    def next_draws(trial: int) -> tuple[float, ...]:
        _attempt(transform, sample, trial)
        return np.random.random_sample(), random.random(), float(torch.rand((), dtype=torch.double))

    return any(one == other for one, other in zip(next_draws(0), next_draws(1), strict=True))
