"""What a real run does with the findings of its checks: silence, place, show, or stop."""

from collections.abc import Iterable
from dataclasses import replace

from odet.checks.silencing import silenced_text, split_silenced
from odet.cluster.ranks import is_main
from odet.config.load import Loaded
from odet.config.sections import Section, plain
from odet.findings import Finding, OdetError
from odet.reporting.terminal import say, show_finding


class Gate:
    def __init__(self, loaded: Loaded, *, strict: bool) -> None:
        self.as_written = Section(plain(Section.of(loaded.cfg).values))
        self._origins = loaded.origins
        self._stopping = ("error", "warning") if strict else ("error",)
        self._held: Finding | None = None

    def report(self, findings: Iterable[Finding], *, may_stop: bool = True) -> None:
        """Show them all, and stop at the worst, if any is bad enough."""
        self._end_with(self._show_all_but_worst(findings), may_stop=may_stop)

    def hold(self, findings: Iterable[Finding]) -> None:
        """Show them, but leave it to `release` whether the worst stops the run."""
        self._held = self._show_all_but_worst(findings)

    def release(self, *, may_stop: bool) -> None:
        held, self._held = self._held, None
        self._end_with(held, may_stop=may_stop)

    def _show_all_but_worst(self, findings: Iterable[Finding]) -> Finding | None:
        kept, silenced = split_silenced(self.as_written, findings)
        if silenced:
            say(silenced_text(silenced), "dim")
        worst = next((f for level in self._stopping for f in kept if f.severity == level), None)
        for finding in kept:
            if finding is not worst:
                self._show(finding)
        return worst

    def _end_with(self, worst: Finding | None, *, may_stop: bool) -> None:
        if worst is not None and may_stop:
            if worst.severity != "error":
                worst = replace(worst, remedy=f"{worst.remedy} --strict stops for any warning.")
            raise OdetError.of(worst)  # `entry.diagnosed` places it.
        if worst is not None:
            self._show(worst)

    def _show(self, finding: Finding) -> None:
        if is_main():
            show_finding(self._origins.place(finding))
