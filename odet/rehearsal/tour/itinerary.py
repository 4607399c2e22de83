"""Move the runner's clock from one planned step to the next."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from mmcv.runner import Hook

from odet.engine.hooks import EngineHook
from odet.rehearsal.tour.plan import Plan

_SECONDS_FOR_ALL_EPOCHS = 60


class Curtain(BaseException):
    """Ends the runner's loop before its time."""


class Itinerary(EngineHook):
    """Must run before all other hooks."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._length = plan, plan.schedule.steps_per_epoch
        self._ahead: deque[int] = deque()
        self._dry_since = time.monotonic()
        self.step = 0
        """The one in hand; between epochs, the last one or the next."""
        self.visited: list[int] = []
        self.escorted: Sequence[Hook] = ()
        """Hooks that are called for the steps in between too."""

    @property
    def has_jumped(self) -> bool:
        return bool(self.visited) and self.visited[-1] - self.visited[0] >= len(self.visited)

    @contextmanager
    def real_work(self) -> Iterator[None]:
        """Its time does not count against the budget."""
        started = time.monotonic()
        try:
            yield
        finally:
            self._dry_since += time.monotonic() - started

    def before_run(self, runner: Any) -> None:
        self._ahead = deque(sorted(step for step in self._plan.steps if step >= runner.iter))
        self._dry_since, self.step = time.monotonic(), runner.iter

    def before_train_epoch(self, runner: Any) -> None:
        if not self._ahead:
            raise Curtain
        if self._is_past(_SECONDS_FOR_ALL_EPOCHS) and not self._plan.thorough:
            last = self._ahead[-1] // self._length
            self._ahead = deque(step for step in self._ahead if step // self._length == last)
        self.step = self._ahead[0]
        if (epoch := self.step // self._length) != runner.epoch:
            runner._epoch, runner._iter = epoch, self.step

    def steps(self, runner: Any) -> Iterator[int]:
        """Those of this epoch, or of a whole iteration-based run."""
        ahead = self._ahead
        while ahead and not (runner.by_epoch and ahead[0] // self._length != runner.epoch):
            step = ahead.popleft()
            if not self._is_past(self._plan.steps[step].value):
                self.step = step
                yield step
        if not self._plan.schedule.ends_epoch(self.step):
            raise Curtain

    def before_train_iter(self, runner: Any) -> None:
        if self.escorted and self.visited:
            self._escort(runner, range(self.visited[-1] + 1, self.step))
        self._set_clock(runner, self.step)
        self.visited.append(self.step)

    def _escort(self, runner: Any, steps: range) -> None:
        for step in steps:
            if self._is_past(_SECONDS_FOR_ALL_EPOCHS):
                return
            self._set_clock(runner, step)
            for stage in ("before_train_iter", "after_train_iter"):
                for hook in self.escorted:
                    with suppress(Exception):  # Only a crash at a real step counts.
                        getattr(hook, stage)(runner)

    def _set_clock(self, runner: Any, step: int) -> None:
        runner._iter = step
        if runner.by_epoch:
            runner._inner_iter = step % self._length

    def _is_past(self, seconds: float) -> bool:
        return time.monotonic() - self._dry_since > seconds
