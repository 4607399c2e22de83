"""Which steps of the real schedule a rehearsal visits. Steps count from 0 through the whole run."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from itertools import chain, product
from typing import Self

from odet.config.sections import Section
from odet.config.settings import runner_settings

_OPENING = 10
_MOST_EPOCHS = 1000
_NOTABLE_PARTS = 12
_NUMBERS_OF_THE_MODEL = 6


class Need(Enum):
    """Why a step is visited, as the seconds of dry steps after which it no longer is."""

    NAMED = float("inf")
    ROUND = 10
    FILLER = 3


@dataclass(frozen=True)
class Schedule:
    steps_per_epoch: int
    total_steps: int
    epochs: int | None
    """None for an iteration-based run."""

    @classmethod
    def of(cls, root: Section, steps_per_epoch: int) -> Self:
        runner = runner_settings(root)
        epochs = runner.get("max_epochs")
        total = epochs * steps_per_epoch if epochs else runner["max_iters"]
        return cls(steps_per_epoch, total, epochs)

    @property
    def resume_step(self) -> int:
        """After it, a checkpoint is due at the latest: one that leaves something to resume."""
        return self.steps_per_epoch - 1 if (self.epochs or 1) > 1 else max(self.total_steps - 2, 0)

    def ends_epoch(self, step: int) -> bool:
        return self.epochs is not None and (step + 1) % self.steps_per_epoch == 0

    def bounds(self, epoch: int) -> tuple[int, int]:
        return epoch * self.steps_per_epoch, (epoch + 1) * self.steps_per_epoch - 1


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    steps: Mapping[int, Need]
    real: frozenset[int]
    thorough: frozenset[int] = frozenset()
    """Real steps after which an evaluation or a save is real too."""
    notable: frozenset[int] = frozenset()
    """Real if anything has changed, even what changes all the time."""

    def only(self, steps: Iterable[int], real: Iterable[int]) -> Self:
        kept = dict.fromkeys(steps, Need.NAMED)
        return replace(self, steps=kept, real=frozenset(real) | self.thorough, notable=frozenset())

    def until(self, max_iters: int | None) -> Self:
        """For a run that stops there, before its schedule does."""
        if max_iters is None or max_iters >= self.schedule.total_steps:
            return self
        steps = {step: need for step, need in self.steps.items() if step < max_iters}
        first, _ = self.schedule.bounds((max_iters - 1) // self.schedule.steps_per_epoch)
        steps |= dict.fromkeys((first, max_iters - 1), Need.NAMED)
        return replace(self, steps=steps, real=self.real | {max_iters - 1})


def whole_plan(
    schedule: Schedule, budget: int, of_hooks: Iterable[float], of_model: Iterable[float]
) -> Plan:
    """Each epoch's first and last step. Then, up to `budget`, those that the numbers may mean."""
    total, last = schedule.total_steps, schedule.total_steps - 1
    notable = _notable(schedule, sorted(of_model, reverse=True))
    epochs = range(min(schedule.epochs or 0, _MOST_EPOCHS))
    boundaries = chain.from_iterable(map(schedule.bounds, epochs))
    due = (*range(_OPENING), *boundaries, *notable, schedule.resume_step, last)
    steps = {step: Need.NAMED for step in due if 0 <= step < total}
    # A long schedule's boundaries must not crowd out all the rest.
    room = max(budget, len(steps) + budget // 3)
    wishes = {
        Need.NAMED: _named(schedule, sorted(set(of_hooks), reverse=True)),
        Need.ROUND: _round(total),
        Need.FILLER: range(min(total, room)),
    }
    for need, wished in wishes.items():
        for step in wished:
            if len(steps) < room and 0 <= step < total:
                steps.setdefault(step, need)
    for epoch in {step // schedule.steps_per_epoch for step in steps if schedule.epochs}:
        steps |= dict.fromkeys(schedule.bounds(epoch), Need.NAMED)  # Those past the most.
    return Plan(schedule, steps, frozenset({0, min(1, last), last}), notable=notable)


def brief_plan(schedule: Schedule, log_interval: int) -> Plan:
    """The first and last epoch, with no dry step. Ranks could not agree on which are."""
    last = schedule.total_steps - 1
    ends = (
        chain(schedule.bounds(0), schedule.bounds(schedule.epochs - 1)) if schedule.epochs else ()
    )
    logged = min(max(log_interval, 1) - 1, schedule.resume_step)
    steps = frozenset({0, logged, schedule.resume_step, *ends, last})
    return Plan(schedule, dict.fromkeys(steps, Need.NAMED), steps, thorough=steps)


def _named(schedule: Schedule, numbers: list[float]) -> Iterator[int]:
    """A number may be a step, an interval, a step within an epoch, or a share of the run."""
    total, length = schedule.total_steps, schedule.steps_per_epoch
    counts = [int(number) for number in numbers if number > 1 and number == int(number)]
    shares = [number for number in numbers if 0 < number < 1]
    for count in counts:
        yield from _around(count)
    for share in (*shares, 1 / 2):
        yield from _around(int(share * total))
    for count in counts:
        yield from (2 * count - 1, 2 * count, total // count * count - 1, total - count)
    epochs = [count for count in counts if count <= (schedule.epochs or 0)]
    for epoch, count in product(epochs, (count for count in counts if count < length)):
        yield from (
            start * length + count - back for start, back in product((epoch - 1, epoch), (0, 1))
        )


def _around(step: int) -> tuple[int, ...]:
    return step - 1, step, step + 1


def _round(total: int) -> Iterator[int]:
    """Both sides of each, roundest first."""
    units = [10**power for power in range(1, len(str(total)))]
    numbers = chain(
        (digit * unit for digit in range(1, 10) for unit in units),
        (2**power for power in range(4, total.bit_length())),
        (digits * unit for unit in reversed(units) for digits in range(10, 100)),
    )
    return chain.from_iterable((number - 1, number) for number in numbers)


def _notable(schedule: Schedule, numbers: list[float]) -> frozenset[int]:
    """Evenly spaced, and wherever a number in the model's own code may mean."""
    total, length, epochs = schedule.total_steps, schedule.steps_per_epoch, schedule.epochs
    unit, units = (length, epochs) if epochs else (1, total)
    steps = {part * units // _NOTABLE_PARTS * unit for part in range(_NOTABLE_PARTS)}
    counts = [int(number) for number in numbers if 1 < number < total and number == int(number)]
    steps.update(*map(_around, counts[:_NUMBERS_OF_THE_MODEL]))
    named_epochs = [count for count in counts if count < (epochs or 0)][:_NUMBERS_OF_THE_MODEL]
    steps.update(epoch * length for count in named_epochs for epoch in (count - 1, count))
    return frozenset(steps)
