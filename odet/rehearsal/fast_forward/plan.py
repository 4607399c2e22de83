"""Choose the steps of the real schedule that a rehearsal visits.

Steps count from 0 through the whole run. The plan depends on the config and the code alone, so it
is the same on any machine.
"""

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from types import CodeType
from typing import Any, Self

from odet.config.budgets import budgets_of
from odet.config.extras import extras_of
from odet.config.keys import keys
from odet.config.sections import Section
from odet.config.settings import runner_settings
from odet.diagnostics.user_code import has_user_code, is_user_code, user_classes

_FIRST_STEPS = 10
_MOST_EPOCHS = 1000
_EVEN_PARTS = 12
_NUMBERS_OF_THE_MODEL = 6
_LONGEST_LIST = 50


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
        """A checkpoint is due after this step at the latest, to leave something to resume."""
        return self.steps_per_epoch - 1 if (self.epochs or 1) > 1 else max(self.total_steps - 2, 0)

    def ends_epoch(self, step: int) -> bool:
        return self.epochs is not None and (step + 1) % self.steps_per_epoch == 0

    def bounds(self, epoch: int) -> tuple[int, int]:
        """The first and the last step of an epoch."""
        return epoch * self.steps_per_epoch, (epoch + 1) * self.steps_per_epoch - 1

    def bounds_around(self, step: int) -> tuple[int, int]:
        return self.bounds(step // self.steps_per_epoch)


@dataclass(frozen=True)
class StepPlan:
    schedule: Schedule
    steps: frozenset[int]
    real: frozenset[int]
    """The steps at which the model is called in any case."""
    thorough: frozenset[int] = frozenset()
    """Real steps after which an evaluation or a save is real too."""
    real_if_changed: frozenset[int] = frozenset()
    """Real if a hook has changed anything at all, even what it changes at every step."""
    time_limit: float = math.inf
    is_for_ranks: bool = False

    def only(self, steps: Iterable[int], real: Iterable[int]) -> Self:
        real = frozenset(real) | self.thorough
        return replace(self, steps=frozenset(steps), real=real, real_if_changed=frozenset())

    def up_to_real_steps(self, way: Iterable[int], targets: set[int]) -> Self:
        """Along `way` to the last target. Each target, and the step before it, is wholly real."""
        real = frozenset(max(step - back, 0) for step in targets for back in (0, 1))
        steps = (step for step in (*way, *real) if step <= max(targets))
        return replace(self, thorough=real).only(steps, real)

    def thinned(self, kept: Iterable[int]) -> list[int]:
        """The steps `kept` and some evenly spaced ones, with what the run needs to end properly."""
        steps = sorted(self.steps)
        spaced = steps[:: len(steps) // _EVEN_PARTS + 1]
        return replace(self, real=frozenset((*spaced, *kept))).essential(steps, 0)

    def until(self, max_iters: int | None) -> Self:
        """For a run that stops there, before its schedule does."""
        if max_iters is None or max_iters >= self.schedule.total_steps:
            return self
        last = max_iters - 1
        steps = {step for step in self.steps if step < last}
        steps |= {self.schedule.bounds_around(last)[0], last}
        return replace(self, steps=frozenset(steps), real=self.real | {last})

    def essential(self, ahead: Sequence[int], current: int) -> list[int]:
        """The fewest of the steps `ahead` with which the run still ends properly."""
        schedule, needed = self.schedule, {*self.real, self.schedule.resume_step}
        if ahead:
            needed.add(ahead[-1])
        if schedule.epochs:
            needed.update(*map(schedule.bounds_around, (current, *needed)))
        return [step for step in ahead if step in needed]


def plan_for(runner: Any, root: Section, schedule: Schedule) -> StepPlan:
    if runner.world_size > 1:
        plan = plan_for_ranks(schedule, root.child(keys().log).get("interval", 1))
    else:
        budgets = budgets_of(root)
        hooks = [*runner.hooks, *filter(is_user_code, runner.own_loops)]
        plan = plan_whole_run(
            schedule,
            budgets.steps,
            hook_numbers=numbers_in([*hooks, *runner.schedules]),
            model_numbers=numbers_in(filter(is_user_code, runner.model.modules())),
            # The framework's hooks do nothing at a step that their settings do not name.
            fills_budget=any(map(is_user_code, hooks)),
        )
        plan = replace(plan, time_limit=budgets.time_limit)
        if any(map(is_user_code, hooks)) or has_user_code(runner.model):
            # What the user's code keeps from one step shows in the very next.
            plan = replace(plan, real=plan.real | {min(1, schedule.total_steps - 1)})
    return plan.until(extras_of(root).max_iters)


def plan_whole_run(
    schedule: Schedule,
    budget: int,
    *,
    hook_numbers: Iterable[float],
    model_numbers: Iterable[float],
    fills_budget: bool,
) -> StepPlan:
    """Each epoch's first and last step. Then, up to `budget`, those that the numbers may mean."""
    total, last = schedule.total_steps, schedule.total_steps - 1
    real_if_changed = _steps_to_retest(schedule, sorted(model_numbers, reverse=True))
    epochs = range(min(schedule.epochs or 0, _MOST_EPOCHS))
    boundaries = chain.from_iterable(map(schedule.bounds, epochs))
    required = (*range(_FIRST_STEPS), *boundaries, *real_if_changed, schedule.resume_step, last)
    steps = {step for step in required if 0 <= step < total}
    # The boundaries of a long schedule must not crowd out all the rest.
    room = max(budget, len(steps) + budget // 3)
    for step in chain(
        _steps_meant_by(schedule, sorted(set(hook_numbers), reverse=True)),
        _round_steps(total),
        range(min(total, room) if fills_budget else 0),
    ):
        if len(steps) < room and 0 <= step < total:
            steps.add(step)
    if schedule.epochs:
        steps.update(*map(schedule.bounds_around, list(steps)))
    real = frozenset({0, last})
    return StepPlan(schedule, frozenset(steps), real, real_if_changed=real_if_changed)


def plan_for_ranks(schedule: Schedule, log_interval: int) -> StepPlan:
    """The first and last epoch, with every step real: ranks could not agree on which are dry."""
    ends = (*schedule.bounds(0), *schedule.bounds(schedule.epochs - 1)) if schedule.epochs else ()
    logged = min(max(log_interval, 1) - 1, schedule.resume_step)
    steps = frozenset({0, logged, schedule.resume_step, *ends, schedule.total_steps - 1})
    return StepPlan(schedule, steps, steps, thorough=steps, is_for_ranks=True)


def _steps_meant_by(schedule: Schedule, numbers: list[float]) -> Iterator[int]:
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


def _round_steps(total: int) -> Iterator[int]:
    """The steps on both sides of each round number, the roundest first."""
    units = [10**power for power in range(1, len(str(total)))]
    numbers = chain(
        (digit * unit for digit in range(1, 10) for unit in units),
        (2**power for power in range(4, total.bit_length())),
        (digits * unit for unit in reversed(units) for digits in range(10, 100)),
    )
    return chain.from_iterable((number - 1, number) for number in numbers)


def _steps_to_retest(schedule: Schedule, numbers: list[float]) -> frozenset[int]:
    """Evenly spaced steps, and those that a number in the user's model code may mean."""
    total, length, epochs = schedule.total_steps, schedule.steps_per_epoch, schedule.epochs
    unit, units = (length, epochs) if epochs else (1, total)
    steps = {part * units // _EVEN_PARTS * unit for part in range(_EVEN_PARTS)}
    counts = [int(number) for number in numbers if 1 < number < total and number == int(number)]
    steps.update(*map(_around, counts[:_NUMBERS_OF_THE_MODEL]))
    named_epochs = [count for count in counts if count < (epochs or 0)][:_NUMBERS_OF_THE_MODEL]
    steps.update(epoch * length for count in named_epochs for epoch in (count - 1, count))
    return frozenset(steps)


def numbers_in(components: Iterable[Any]) -> set[float]:
    """What they may compare with the clock: numbers in their settings, and in the user's code."""
    values: list[Any] = []
    for component in components:
        values += vars(component).values()
        for cls in user_classes(component):
            for member in vars(cls).values():
                values += _constants(member) if inspect.isfunction(member) else [member]
    return {abs(number) for value in values for number in _numbers(value, depth=3)}


def _constants(function: Any) -> Iterator[Any]:
    function = inspect.unwrap(function)
    codes = [function.__code__] if inspect.isfunction(function) else []
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        yield from code.co_consts
        yield from (function.__globals__.get(name) for name in code.co_names)


def _numbers(value: Any, depth: int) -> Iterator[float]:
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        yield value
    elif depth and isinstance(value, list | tuple | set | frozenset | Mapping):
        items = [*value, *value.values()] if isinstance(value, Mapping) else list(value)
        for item in items[:_LONGEST_LIST]:
            yield from _numbers(item, depth - 1)
