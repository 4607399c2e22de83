"""Gather what goes wrong, so that a rehearsal can go on and find the rest."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mmcv import Config

from odet.checks.crashes import diagnose
from odet.checks.silencing import split_silenced
from odet.checks.tracebacks import frames_of, is_users_file
from odet.config.sections import Section
from odet.findings import Finding, OdetError, RankFailedError, UsageError
from odet.rehearsal.report import Report
from odet.rehearsal.stages import StageClock
from odet.reporting.log import log_traceback

Identity = tuple[str, str]


class Faults:
    def __init__(self, cfg: Config, report: Report, clock: StageClock, *, goes_on: bool) -> None:
        """Without `goes_on`, the first crash is raised."""
        self._cfg, self._report, self._clock, self._goes_on = cfg, report, clock, goes_on
        self._known: dict[Identity, str] = {}
        """With the stage that each was met in."""
        self._explained: set[str] = set()
        """The codes of the errors that checks have found."""
        self.on_crash: Callable[[Exception, Finding], None] = lambda error, finding: None
        """Told of each crash that becomes a finding."""

    def bookmark(self) -> Callable[[], None]:
        """Returns what puts the report back as it is now. The stages keep their seconds."""
        report = self._report
        lists: list[list[Any]] = [report.findings, report.silenced, report.untested]
        kept = [(entries, list(entries)) for entries in lists]
        known, explained = dict(self._known), set(self._explained)
        statuses = [(stage, stage.status) for stage in report.stages]

        def restore() -> None:
            self._known, self._explained = dict(known), set(explained)
            for entries, then in kept:
                entries[:] = then
            for stage, status in statuses:
                stage.status = status

        return restore

    def note(self, findings: Iterable[Finding]) -> None:
        kept, silenced = split_silenced(Section.of(self._cfg), findings)
        self._report.findings += [found for found in kept if found not in self._report.findings]
        self._report.silenced += silenced
        if errors := {finding.code for finding in kept if finding.severity == "error"}:
            self._explained |= errors
            self._clock.fail()

    @property
    def has_errors(self) -> bool:
        return any(finding.severity == "error" for finding in self._report.findings)

    def untested(self, line: str) -> None:
        if line not in self._report.untested:
            self._report.untested.append(line)

    def describe(self, error: Exception, circumstances: str = "") -> Finding:
        finding = diagnose(error, self._cfg)
        return replace(finding, message=f"{finding.message}\n{circumstances}".rstrip())

    def identify(self, error: Exception) -> Identity:
        """The same for each time that one fault strikes. It is quick."""
        if isinstance(error, OdetError):
            return error.finding.code, error.finding.where
        frames = frames_of(error)
        frame = [frames[-1], *(one for one in frames if is_users_file(one.filename))][-1]
        return type(error).__name__, f"{frame.filename}:{frame.lineno}"

    def is_known(self, error: Exception) -> bool:
        return self.identify(error) in self._known

    def crashed(self, error: Exception, circumstances: str = "") -> None:
        """Call it while the error is being handled."""
        if not self._goes_on or isinstance(error, UsageError | RankFailedError):
            raise error
        if not self.is_known(error):
            self._known[self.identify(error)] = self._clock.current
            log_traceback()
            finding = self.describe(error, circumstances)
            if self._follows_from_earlier(finding):
                self.untested(
                    f"part of the {self._clock.current} stage: an error above is in the way"
                )
            else:
                self._report.findings.append(finding)
                self.on_crash(error, finding)
        elif self._known[self.identify(error)] in ("evaluate", "checkpoint"):
            return  # Dry work repeats it, and is charged to training.
        self._clock.fail()

    @contextmanager
    def tolerated(self, circumstances: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.crashed(error, circumstances)

    def _follows_from_earlier(self, finding: Finding) -> bool:
        if finding.code != "crash":
            return finding.code in self._explained
        return bool(self._explained) and not is_users_file(finding.where.rpartition(":")[0])
