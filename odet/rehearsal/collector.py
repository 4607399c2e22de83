"""Collect findings and crashes, so that a rehearsal can go on after a fault and find the rest."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from odet.checks.crash_site import CrashSite
from odet.checks.crashes import diagnose
from odet.checks.silencing import split_silenced
from odet.config.origins import Origins
from odet.config.sections import Change, Section, net_changes
from odet.data.built_datasets import Draws
from odet.diagnostics.findings import Finding, OdetError, RankFailedError, UsageError
from odet.diagnostics.tracebacks import blamed_frame, frames_of, log_traceback
from odet.diagnostics.user_code import is_user_file
from odet.framework import Config
from odet.rehearsal.report import Report, StageResult

CrashKey = tuple[str, str]
"""The same each time that one fault strikes: its kind and its place."""

# Skipped steps repeat these stages' work, and their time is charged to training.
_REPEATED_IN_TRAINING = ("evaluate", "checkpoint")


def crash_key(error: Exception) -> CrashKey:
    if isinstance(error, OdetError):
        return error.finding.code, error.finding.where
    frame = blamed_frame(error)
    return type(error).__name__, f"{frame.filename}:{frame.lineno}"


@dataclass(frozen=True)
class RecordedCrash:
    """What the search for a cause needs. The exception itself would keep a model in memory."""

    key: CrashKey
    finding: Finding
    stage: str
    draws: Draws | None
    """The samples that it came with, if they are known."""
    step: int | None
    functions: frozenset[str]
    words: frozenset[str]
    """Those of its message and its statement, and the classes whose methods were running."""
    component: str
    """The config key of the component in which it happened, or nothing."""
    is_in_users_code: bool
    users_classes: frozenset[str]
    """The user's classes whose own code was running innermost."""

    @property
    def is_in_hook(self) -> bool:
        """Outside the work of a step or an evaluation, which hooks do too."""
        is_in_step = {"train_step", "loss_of", "backward", "_fetch_one"} & self.functions
        return self.step is not None and self.stage != "evaluate" and not is_in_step

    @property
    def is_past_the_loss(self) -> bool:
        """Whether it came after the model's forward pass."""
        is_inside = not self.functions.isdisjoint(("train_step", "loss_of"))
        return not is_inside or not self.functions.isdisjoint(("update_params", "check_gradients"))

    @property
    def is_late(self) -> bool:
        """Whether a step like it has worked before, so that something must have changed."""
        return bool(self.step) and self.stage != "evaluate"

    @property
    def is_from_a_check(self) -> bool:
        """Whether a check has met it in the built model, as it tried the real image sizes."""
        return self.stage == "train" and self.step is None and self.draws is None


class _StageTimer:
    """Charges time to the current stage. A stage may be entered many times, and in any attempt."""

    def __init__(self) -> None:
        self.current = "config"
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._since: float | None = None

    def enter(self, stage: str) -> None:
        now = time.perf_counter()
        if self._since is not None:
            self.seconds[self.current] += now - self._since
        self.current, self._since = stage, now


class FindingCollector:
    """What a rehearsal, or one attempt of it, has found, changed and left untested."""

    def __init__(self, cfg: Config | None = None, *, stops_at_first_crash: bool) -> None:
        self.cfg = cfg
        """The config as written, once it is loaded."""
        self.changes: list[Change] = []
        self.on_crash: Callable[[Exception, RecordedCrash], None] = lambda error, crash: None
        """Called for each crash that becomes a finding."""
        self.on_finding: Callable[[Finding], None] = lambda finding: None
        """Called as soon as a finding is known, or its cause."""
        self.crashes: list[RecordedCrash] = []
        self.has_errors = False
        self._stops_at_first_crash = stops_at_first_crash
        self._timer = _StageTimer()
        self._findings: list[Finding] = []
        self._silenced: list[Finding] = []
        self._untested: list[str] = []
        self._entered_stages: set[str] = set()
        self._failed_stages: set[str] = set()
        self._stage_of_crash: dict[CrashKey, str] = {}
        self._codes_of_errors: set[str] = set()
        """Of the errors that checks have found, as opposed to crashes."""

    def for_attempt(self) -> Self:
        """An empty collector that knows this one's faults, and so does not report them again."""
        child = type(self)(self.cfg, stops_at_first_crash=self._stops_at_first_crash)
        child._timer, child.has_errors = self._timer, self.has_errors
        child.on_finding = self.on_finding
        child._stage_of_crash = dict(self._stage_of_crash)
        child._codes_of_errors = set(self._codes_of_errors)
        return child

    def merge(self, attempt: Self) -> None:
        self._findings += attempt._findings
        self.crashes += attempt.crashes
        self._silenced += attempt._silenced
        self._untested += attempt._untested
        self.changes += attempt.changes
        self._entered_stages |= attempt._entered_stages
        self._failed_stages |= attempt._failed_stages
        self.has_errors |= attempt.has_errors

    @property
    def stage(self) -> str:
        return self._timer.current

    def enter(self, stage: str) -> None:
        self._timer.enter(stage)
        self._entered_stages.add(stage)

    def has_entered(self, stage: str) -> bool:
        return stage in self._entered_stages

    def fail_stage(self) -> None:
        self._failed_stages.add(self.stage)

    def add(self, findings: Iterable[Finding]) -> None:
        kept, silenced = split_silenced(self._root, findings)
        self._findings += kept
        self._silenced += silenced
        for finding in kept:
            self.on_finding(finding)
        if codes := {finding.code for finding in kept if finding.severity == "error"}:
            self._codes_of_errors |= codes
            self.has_errors = True
            self.fail_stage()

    def replace(self, finding: Finding, better: Finding) -> None:
        self._findings[self._findings.index(finding)] = better
        self.on_finding(better)

    def has_found(self, *codes: str) -> bool:
        return any(one.code in codes or one.cause in codes for one in self._findings)

    def not_tested(self, line: str) -> None:
        self._untested.append(line)

    def add_crash(
        self,
        error: Exception,
        circumstances: str = "",
        draws: Draws | None = None,
        *,
        step: int | None = None,
    ) -> None:
        """Report the exception that is being handled, unless it has been reported already."""
        if self._stops_at_first_crash or isinstance(error, UsageError | RankFailedError):
            raise error
        if self._stage_of_crash.get(crash_key(error)) not in _REPEATED_IN_TRAINING:
            self.fail_stage()
        if self.has_seen(error):
            return
        self._stage_of_crash[crash_key(error)] = self.stage
        log_traceback()
        finding = self.describe(error, circumstances)
        if self._follows_from_earlier_error(error, finding):
            self.not_tested(f"part of the {self.stage} stage: an error above is in the way")
        else:
            self._findings.append(finding)
            self.has_errors = True
            self.crashes.append(crash := self._record(error, finding, draws, step))
            self.on_finding(finding)
            self.on_crash(error, crash)

    def _record(
        self, error: Exception, finding: Finding, draws: Draws | None, step: int | None
    ) -> RecordedCrash:
        site = CrashSite.of(error, self._root)
        return RecordedCrash(
            crash_key(error),
            finding,
            self.stage,
            draws,
            step,
            functions=frozenset(frame.name for frame in frames_of(error)),
            words=site.words.union(re.findall(r"\w+", finding.message)),
            component=site.component.key if site.component else "",
            # A loader worker's statements are gone, but its frames are known.
            is_in_users_code=site.is_in_users_code or is_user_file(frames_of(error)[-1].filename),
            users_classes=site.users_classes,
        )

    @property
    def _root(self) -> Section:
        return Section.of({} if self.cfg is None else self.cfg)

    def add_final_crash(self, error: Exception) -> Finding:
        """Report the exception that has ended the whole rehearsal."""
        self.fail_stage()
        self._findings.append(finding := self.describe(error))
        self.not_tested("all that comes after the fault")
        return finding

    @contextmanager
    def catching_crashes(self, circumstances: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.add_crash(error, circumstances)

    def has_seen(self, error: Exception) -> bool:
        return crash_key(error) in self._stage_of_crash

    def describe(self, error: Exception, circumstances: str = "") -> Finding:
        finding = diagnose(error, self.cfg)
        return replace(finding, message=f"{finding.message}\n{circumstances}".rstrip())

    def _follows_from_earlier_error(self, error: Exception, finding: Finding) -> bool:
        if finding.code != "crash":
            return finding.code in self._codes_of_errors
        return bool(self._codes_of_errors) and not is_user_file(blamed_frame(error).filename)

    def write_into(self, report: Report, stages: Sequence[str], origins: Origins | None) -> None:
        """`origins` gives each finding about a config key its file and line."""

        def placed(findings: list[Finding]) -> list[Finding]:
            return list(dict.fromkeys(map(origins.place, findings) if origins else findings))

        self._timer.enter(self.stage)
        report.stages = [self._result_of(stage) for stage in stages]
        report.findings, report.silenced = placed(self._findings), placed(self._silenced)
        report.changes = net_changes(self.changes)
        report.untested = list(dict.fromkeys(self._untested))

    def _result_of(self, stage: str) -> StageResult:
        seconds = self._timer.seconds[stage]
        if stage in self._failed_stages:
            return StageResult(stage, "failed", seconds)
        return StageResult(stage, "passed" if stage in self._entered_stages else "skipped", seconds)
