"""Watch the user's own hooks through a tour."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from odet.checks.hooks import check_hook_times, check_hooks_called
from odet.checks.own_code import is_users
from odet.findings import Finding, some_of
from odet.rehearsal.tour.effects import HookEffects
from odet.rehearsal.tour.leaks import Leaks
from odet.rehearsal.tour.lookups import Lookups
from odet.rehearsal.tour.tour import Tour
from odet.rehearsal.tour.updates import Updates


class Conduct:
    """Make it before the tour runs."""

    def __init__(self, tour: Tour) -> None:
        self._tour, runner, schedule = tour, tour.runner, tour.plan.schedule
        self._late = list(check_hook_times(tour.hooks, schedule.epochs, schedule.total_steps))
        self._effects, self._leaks = HookEffects(runner), Leaks(runner)
        self._updates = Updates(runner) if is_users(runner.optimizer_hook) else None
        self._lookups = runner.log_buffer.output = Lookups()
        tour.around_users_hook = self._around
        runner.register_hook(self._effects, "LOWEST")
        runner.register_hook(self._leaks, "LOWEST")

    @contextmanager
    def _around(self, hook: Any) -> Iterator[None]:
        with self._effects.of(hook), self._lookups.by(hook):
            yield

    def findings(self) -> Iterator[Finding]:
        tour = self._tour
        has_ended = "after_run" in tour.stages_seen
        yield from (*self._late, *self._effects.findings(), *self._leaks.findings())
        if self._updates:
            yield from self._updates.findings(is_whole_run=has_ended)
        if tour.script.metrics:
            yield from self._lookups.findings(tour.script.metrics)
        if has_ended:
            yield from check_hooks_called(tour.hooks, tour.stages_seen)
        if changed := sorted(tour.understudies.unseen_by_workers):
            yield Finding(
                "stale-workers",
                "warning",
                "data.persistent_workers" if tour.runner.by_epoch else "data.workers_per_gpu",
                f"A hook changes {some_of(changed)}, but the loader's workers keep their copies.",
                "Change it as an epoch starts, with persistent_workers off; or use no workers.",
            )
