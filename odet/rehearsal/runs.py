"""The runs of a rehearsal: the unbroken one, a proof of doubtful crashes, and a resumed one."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from odet.checks.own_code import is_users
from odet.checks.rates import check_rates
from odet.config.extras import extras_of
from odet.config.sections import Section
from odet.debug.effects import limit
from odet.engine.checkpoints import Checkpoint
from odet.engine.runner import Runner
from odet.engine.state import all_groups, group_sizes
from odet.findings import Finding, Severity
from odet.flags import on_odps
from odet.rehearsal.faults import Faults, Identity
from odet.rehearsal.resuming import HOOK_REMEDY, StateRecorder, compare_rates, compare_states
from odet.rehearsal.stages import StageClock
from odet.rehearsal.suspects import Suspects
from odet.rehearsal.tour.conduct import Conduct
from odet.rehearsal.tour.landmarks import numbers_in
from odet.rehearsal.tour.plan import Plan, Schedule, brief_plan, whole_plan
from odet.rehearsal.tour.tour import Crash, Tour
from odet.reporting.log import log_traceback

_NONE_LEFT = Finding(
    "no-checkpoints",
    "warning",
    "checkpoint_config",
    "Each checkpoint is deleted again, so the run would end with none.",
    "Make sure that the hook that deletes old ones spares the newest.",
)


class Runs:
    """Call `unbroken` first."""

    def __init__(
        self, root: Section, faults: Faults, clock: StageClock, saved: set[Path], *, is_alone: bool
    ) -> None:
        self._root, self._faults, self._clock, self._saved = root, faults, clock, saved
        self._is_alone, self._suspects = is_alone, Suspects(faults)
        self._resume_crashes: set[Identity] = set()

    def unbroken(
        self, runner: Runner, schedule: Schedule, on_checkpoint: Callable[[Path], None]
    ) -> Tour:
        plan = self._plan(runner, schedule).until(extras_of(self._root).max_iters)
        tour = Tour(runner, plan, self._clock, self._saved, self._meet)
        self._state = StateRecorder(tour.hooks)
        self._has_own_hooks = any(map(is_users, (runner, *tour.hooks)))
        runner.register_hook(self._state, "LOWEST")
        tour.witness.on_checkpoint = on_checkpoint
        conduct, structure = Conduct(tour), _structure(runner)
        self._clock.enter("train")
        tour.run()
        self._say_what_was_left_out(tour)
        rate = self._root.get("optimizer", {}).get("lr") if self._has_own_hooks else None
        self._faults.note([*check_rates(tour.witness.rates, rate), *conduct.findings()])
        if self._saved and not runner.is_mirrored and not any(map(Path.exists, self._saved)):
            self._faults.note([_NONE_LEFT])
        tour.evaluate_if_never()
        self._first = tour.record
        self._is_rebuilt = self._has_own_hooks and _structure(runner) != structure
        return tour

    def _plan(self, runner: Runner, schedule: Schedule) -> Plan:
        if not self._is_alone:
            return brief_plan(schedule, self._root.get("log_config", {}).get("interval", 1))
        of_model = numbers_in(filter(is_users, runner.model.modules()))
        of_hooks = numbers_in([*runner.hooks, *filter(is_users, [runner])])
        return whole_plan(schedule, limit(self._root, "steps"), of_hooks, of_model)

    def _meet(self, crash: Crash) -> None:
        self._suspects.meet(crash if self._is_alone else replace(crash, is_certain=True))

    def _say_what_was_left_out(self, tour: Tour) -> None:
        schedule, visited = tour.plan.schedule, tour.itinerary.visited
        dry = len(visited) - tour.understudies.real_steps
        left_out = schedule.total_steps - len(visited)
        epochs = (schedule.epochs or 0) - len(
            {step // schedule.steps_per_epoch for step in visited}
        )
        if left_out:
            whole = f", with {epochs:,} whole epochs" if epochs > 0 else ""
            self._faults.untested(
                f"{left_out:,} of the run's {schedule.total_steps:,} steps{whole}"
            )
        if dry:
            self._faults.untested(f"the model at {dry:,} steps that only the hooks saw")

    def prove(self, fresh_runner: Callable[[], Runner]) -> None:
        if self._suspects:
            plan, meet = self._suspects.plan_of_proof(self._first), self._suspects.meet_again
            proof = Tour(fresh_runner(), plan, self._clock, self._saved, meet)
            self._suspects.escort(proof)
            self._clock.enter("train")
            proof.run()
            self._suspects.acquit_the_rest()

    def resumed(self, runner: Runner, saved: Checkpoint) -> None:
        first = self._first
        steps = [step for step in first.visited if step >= saved.progress.iter]
        # Stock hooks have been through this before; the user's may miss something at any time.
        plan = first.plan.only(steps if self._has_own_hooks else steps[:1], real=steps[:1])
        tour = Tour(runner, plan, self._clock, self._saved, self._meet_resumed, after=first)
        runner.register_hook(state := StateRecorder(tour.hooks), "LOWEST")
        runner.resume_opened(saved)
        tour.run()
        self._clock.enter("resume")
        if not self._resume_crashes:
            self._faults.note(compare_states(self._state, state, is_likely=self._is_resumed))
            self._faults.note(compare_rates(first.rates, tour.witness.rates))

    def resumed_late(self, fresh_runner: Callable[[], Runner]) -> None:
        """Once a hook has rebuilt model or optimizer, a checkpoint may fit no fresh runner."""
        file = self._first.script.file
        if self._is_alone and self._is_rebuilt and not self._resume_crashes and file:
            runner = fresh_runner()
            try:
                runner.resume_opened(Checkpoint.read(file))
            except Exception as error:
                remedy = "Build all layers and parameter groups before the run, and keep them."
                self._report_resume_crash(error, "With its last checkpoint.", remedy)

    @property
    def _is_resumed(self) -> bool:
        return on_odps() or bool(self._root.get("auto_resume"))

    def _meet_resumed(self, crash: Crash) -> None:
        if not self._is_alone:
            raise crash.error
        if self._suspects.has_met(crash.error) or self._resume_crashes:
            return
        self._report_resume_crash(crash.error, crash.moment, HOOK_REMEDY)

    def _report_resume_crash(self, error: Exception, moment: str, remedy: str) -> None:
        self._resume_crashes.add(self._faults.identify(error))
        log_traceback()
        self._clock.enter("resume")
        self._clock.fail()
        found = self._faults.describe(error, moment)
        message = f"An unbroken run works, but a resumed one crashes.\n{found.message}"
        severity: Severity = "error" if self._is_resumed else "warning"
        self._faults.note([Finding("resume-crash", severity, found.where, message, remedy)])


def _structure(runner: Runner) -> tuple[object, ...]:
    shapes = {name: parameter.shape for name, parameter in runner.model.named_parameters()}
    return group_sizes(all_groups(runner.optimizers.values())), shapes
