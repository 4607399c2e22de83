"""A hook may crash only because steps were dry or left out, so real steps must confirm it."""

from collections.abc import Callable
from dataclasses import dataclass

from odet.checks.records import ResumeRecord
from odet.diagnostics.tracebacks import log_traceback
from odet.engine.hooks import EngineHook
from odet.rehearsal.collector import CrashKey, FindingCollector, crash_key
from odet.rehearsal.fast_forward.runner import (
    Crash,
    FastForwardRunner,
    FinishedPass,
    time_limit_text,
)

_MOST_CONFIRMED = 6


@dataclass(frozen=True)
class _UnconfirmedCrash:
    key: CrashKey
    step: int
    hook_name: str


class HookCrashes:
    """Decides what becomes of each crash that a `FastForwardRunner` reports."""

    def __init__(self, collector: FindingCollector, *, is_alone: bool) -> None:
        """On several ranks, `is_alone` is False: every step is real, and every crash is certain."""
        self._collector, self._is_alone = collector, is_alone
        # A hook that fails at every dry step may also have a true fault at a real one.
        self._by_key_and_dryness: dict[tuple[CrashKey, bool], _UnconfirmedCrash] = {}
        self._reported_hooks: set[str] = set()

    def add(self, crash: Crash) -> None:
        if crash.is_certain or not self._is_alone:
            self._report(crash)
        else:
            key = crash_key(crash.error)
            unconfirmed = _UnconfirmedCrash(key, crash.step, type(crash.hook).__name__)
            self._by_key_and_dryness.setdefault((key, crash.is_dry_step), unconfirmed)
        self._collector.enter("train")  # It may have left an evaluation or a save unfinished.

    @property
    def has_unconfirmed(self) -> bool:
        return bool(self._unconfirmed())

    def confirm(self, runner: FastForwardRunner, first: FinishedPass, recorder: EngineHook) -> None:
        """Go the same way with a new runner, with real work at each crash and the step before."""
        names = {crash.hook_name for crash in self._unconfirmed()}
        runner.hooks_called_at_every_step = [h for h in runner.hooks if type(h).__name__ in names]
        steps = {crash.step for crash in self._unconfirmed()[:_MOST_CONFIRMED]}
        plan = first.plan.up_to_real_steps(first.visited_steps, steps)

        def on_crash(crash: Crash) -> None:
            keys = [one.key for one in self._unconfirmed() if one.step == crash.step]
            if keys and crash_key(crash.error) in keys:
                self._report(crash)
            self._collector.enter("train")

        if is_cut_short := runner.follow(plan, on_crash, [recorder]).reached_time_limit:
            self._collector.not_tested(time_limit_text(plan))
        for crash in self._unconfirmed():
            why = "it needs each to be real"
            if is_cut_short or crash.step not in steps:
                why = f"it crashed at step {crash.step + 1:,}, which was not tried with real steps"
            self._collector.not_tested(f"{crash.hook_name} at most steps: {why} ({crash.key[0]})")

    def after_resume(self, record: ResumeRecord) -> Callable[[Crash], None]:
        """What to do with a resumed run's crashes: record the first that the first run had not."""

        def on_crash(crash: Crash) -> None:
            if not self._is_alone:
                raise crash.error
            keys = {key for key, _ in self._by_key_and_dryness}
            is_new = not (self._collector.has_seen(crash.error) or crash_key(crash.error) in keys)
            if is_new and record.crash is None:
                log_traceback()
                record.crash = self._collector.describe(crash.error, crash.moment)
            self._collector.enter("train")

        return on_crash

    def _unconfirmed(self) -> list[_UnconfirmedCrash]:
        # After a hook's first reported crash, its others may only follow from that one.
        crashes = self._by_key_and_dryness.values()
        return [crash for crash in crashes if crash.hook_name not in self._reported_hooks]

    def _report(self, crash: Crash) -> None:
        name = type(crash.hook).__name__
        if crash.hook is None or name not in self._reported_hooks:
            self._collector.add_crash(crash.error, crash.moment, step=crash.step)
        if crash.hook is not None and not isinstance(crash.hook, EngineHook):
            self._reported_hooks.add(name)
