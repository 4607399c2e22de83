"""`debug_config`: how much work a rehearsal does, and what the debug flags take "a few" to mean.

Budgets count work, so that a slow machine finds what a fast one does. Time limits are only a safety
net, and the report says when one was reached.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from odet.config.sections import Section
from odet.diagnostics.findings import OdetError, did_you_mean

SECTION = "debug_config"
_EARLIER_NAMES = {"pictures": "images", "picture_side": "image_side"}


@dataclass(frozen=True)
class Budgets:
    images: int = 4
    """How many images of a split `LESS_DATA` keeps."""
    boxes: int = 5
    """How many boxes of an image `LESS_BBOXES` keeps."""
    image_side: int = 160
    """The longest side of a training image, in the first attempt."""
    steps: int = 1000
    """How many steps of the schedule the hooks see."""
    overfit_steps: int = 300
    image_megabytes: int = 400
    """How much of the image files is decoded."""
    pipeline_draws: int = 300
    """The most samples that go through the training pipeline, besides the hard ones."""
    search_work: int = 72
    """How much is spent on trials that look for a cause. One step with a new model costs 6."""
    time_limit: int = 60
    """The seconds after which any one part of the rehearsal is cut short."""
    picture_seconds: int | None = None
    """If it is set, images are decoded for this long, in place of `image_megabytes`."""
    pipeline_seconds: int | None = None
    """If it is set, the pipelines run for this long, in place of their usual budget."""


def budgets_of(root: Section) -> Budgets:
    given = root.get(SECTION, {})
    if not isinstance(given, Mapping):
        message = f"It is {given!r}, which is not a dictionary."
        raise _bad_budget(SECTION, message, "Write it like dict(steps=5000).")
    names = [field.name for field in fields(Budgets)]
    for key, value in given.items():
        where = f"{SECTION}.{key}"
        if key not in (*names, *_EARLIER_NAMES):
            remedy = did_you_mean(key, [*names, *_EARLIER_NAMES], f"Choose from {names}.")
            raise _bad_budget(where, "There is no such setting.", remedy)
        if type(value) is not int or value < 1:
            raise _bad_budget(where, f"It is {value!r}.", "Give a whole number, 1 or more.")
    return Budgets(**{str(_EARLIER_NAMES.get(key, key)): value for key, value in given.items()})


def _bad_budget(where: str, message: str, remedy: str) -> OdetError:
    return OdetError(message, code="bad-config", where=where, remedy=remedy)
