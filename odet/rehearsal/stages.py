"""Keep track of the stage that a rehearsal is in."""

import time

from odet.rehearsal.report import Stage


class StageClock:
    """Charges time, and any crash, to the current stage. Stages may be entered many times."""

    def __init__(self, stages: list[Stage]) -> None:
        self._stages = {stage.name: stage for stage in stages}
        self._current = stages[0]
        self._since: float | None = None

    @property
    def current(self) -> str:
        return self._current.name

    def enter(self, name: str) -> None:
        self.stop()
        self._current, self._since = self._stages[name], time.perf_counter()
        if self._current.status == "skipped":
            self._current.status = "passed"

    def fail(self, name: str | None = None) -> None:
        self._stages[name or self.current].status = "failed"

    def stop(self) -> None:
        if self._since is not None:
            self._current.seconds += time.perf_counter() - self._since
            self._since = None
