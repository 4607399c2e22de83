"""Decide whether a step, an evaluation or a save is done for real."""

from typing import Any, Literal

from odet.engine.evaluation import Evaluation
from odet.engine.state import all_groups, group_sizes
from odet.rehearsal.tour.changes import Changes
from odet.rehearsal.tour.counters import Counters
from odet.rehearsal.tour.plan import Plan

Work = Literal["step", "val step", "evaluation", "save", "best save"]

_MOST_KINDS_OF_CHANGE = 12


class Casting:
    """Work is real the first time, and again after a change of a new kind."""

    def __init__(self, runner: Any, plan: Plan, done_before: set[Work]) -> None:
        self._runner, self._plan = runner, plan
        self._changes = Changes(self._watched)
        self.counters = Counters(runner.model.module)
        self.changed: set[str] = set()
        self._new_kinds = self._all_changes = 0
        self._done = dict.fromkeys(done_before, (0, 0))
        self._follows_changes = not done_before

    def is_real(self, work: Work, step: int) -> bool:
        self._poll()
        if work not in self._done or step in (self._plan.real if work == "step" else ()):
            return True
        if step in self._plan.thorough:
            return True
        kinds_then, changes_then = self._done[work]
        is_stale = changes_then < self._all_changes or (work == "step" and bool(self.counters))
        if work == "step":
            is_worth_it = step in self._plan.notable
        else:
            is_worth_it = work == "evaluation" and step == self._plan.schedule.total_steps - 1
        is_new = kinds_then < self._new_kinds and work != "best save"
        return self._follows_changes and (is_new or (is_stale and is_worth_it))

    def was_real(self, work: Work) -> None:
        self._done[work] = self._new_kinds, self._all_changes
        self.accept_changes()

    def accept_changes(self) -> None:
        """What real work changes by itself has been tested with it."""
        self._changes.poll()

    @property
    def done(self) -> set[Work]:
        return set(self._done)

    def _poll(self) -> None:
        if not (self._follows_changes and (changed := self._changes.poll()) and self._done):
            return
        self._all_changes += 1
        if changed - self.changed and self._new_kinds < _MOST_KINDS_OF_CHANGE:
            self._new_kinds += 1
        self.changed |= changed

    def _watched(self) -> dict[str, Any]:
        runner = self._runner
        optimizers = runner.optimizers.values()
        roots = {
            "model": runner.model.module,
            "data": runner.train_loader.dataset,
            "optimizer": (*map(id, optimizers), *group_sizes(all_groups(optimizers))),
            "hooks": tuple(map(id, runner.hooks)),
        }
        for hook in runner.hooks:
            if isinstance(hook, Evaluation):
                roots |= {"validation": hook.dataloader.dataset, "evaluation": hook.eval_kwargs}
        return roots
