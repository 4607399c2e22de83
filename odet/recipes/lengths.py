"""Lengths in epochs or steps, and how they change with the length of the run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from odet.config.sections import Section
from odet.config.settings import runner_settings


@dataclass(frozen=True)
class Length:
    count: float
    in_epochs: bool


@dataclass(frozen=True)
class Rescaling:
    """Maps a moment of the model's own run to the run that the recipe asks for."""

    old: Length
    new: Length
    steps_factor: float
    """For counts of steps in an epoch-based run, whose share of the run is not known."""

    @property
    def changes_unit(self) -> bool:
        return self.new.in_epochs != self.old.in_epochs

    def moved(self, value: float, *, in_epochs: bool) -> tuple[float, bool]:
        """The moment at the same share of the run, and whether that is in epochs."""
        if in_epochs == self.old.in_epochs:
            return value * self.new.count / self.old.count, self.new.in_epochs
        return value * self.steps_factor, in_epochs

    def counts_epochs(self, hook: Section) -> bool:
        return self.old.in_epochs and hook.get("by_epoch", True)

    def last(self, *, in_epochs: bool) -> float:
        """The latest moment in that unit which leaves some of the run, if that is known."""
        return self.new.count - 1 if in_epochs == self.old.in_epochs else math.inf

    def milestones(self, moments: Sequence[int], *, in_epochs: bool) -> list[float]:
        factor, last = self.moved(1, in_epochs=in_epochs)[0], self.last(in_epochs=in_epochs)
        return sorted({min(round(at * factor), last) for at in moments} - {0})


def whole(count: float) -> int:
    return max(round(count), 1)


def counts_in_epochs(root: Section) -> bool:
    return runner_settings(root).get("max_epochs") is not None


def run_length(root: Section) -> int:
    runner = runner_settings(root)
    return runner.get("max_epochs") or runner["max_iters"]
