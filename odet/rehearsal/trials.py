"""Try one step of a run with another config or at another size, and report nothing of it.

The search for a crash's cause, the check of whether shrinking caused it, and the comparison with a
relative are all made of such trials.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import cycle, islice
from typing import Any

from odet.checks.model.measures import Measures, measured
from odet.checks.pipeline.provenance import BatchTracer
from odet.checks.pipeline.sampling import redraw
from odet.config.load import make_config
from odet.config.sections import plain
from odet.config.settings import batch_size
from odet.config.splits import outermost
from odet.data.built_datasets import lend_pipelines
from odet.diagnostics.bisection import Result
from odet.diagnostics.tracebacks import as_fault, log_traceback
from odet.engine.hooks import EngineHook
from odet.framework import framework
from odet.rehearsal.collector import CrashKey, FindingCollector, RecordedCrash, crash_key
from odet.rehearsal.fast_forward.plan import Schedule, plan_for
from odet.rehearsal.fast_forward.runner import Crash
from odet.rehearsal.model_probes import require_finite
from odet.rehearsal.shrink import Scale
from odet.rehearsal.state import Attempt, Rehearsal
from odet.virtual_gpu.device import active_gpu
from odet.virtual_gpu.memory import MemoryCounter

_IMAGES_PER_UNIT_OF_WORK = 10_000


class Step(IntEnum):
    """How far a trial goes. The value is about how much work that is."""

    SAMPLES = 1
    BUILD = 3
    HOOKS = 4
    """The schedule, repeating the results of the rehearsal's own steps and evaluations."""
    EVALUATION = 5
    BATCH = 6
    SCHEDULE = 12


def steps_to_reproduce(crash: RecordedCrash) -> list[Step]:
    """Those in which a crash may come again, cheapest first."""
    if crash.stage == "data":
        return [Step.SAMPLES]
    if crash.stage in ("config", "build"):
        return [Step.BUILD]
    if crash.stage == "evaluate":
        return [Step.EVALUATION, Step.SCHEDULE]
    if crash.is_from_a_check:
        return [Step.BATCH]
    if crash.is_in_hook:
        return [Step.HOOKS, Step.SCHEDULE]
    return [Step.SCHEDULE] if crash.is_late else [Step.BATCH, Step.SCHEDULE]


@dataclass
class Outcome:
    crashes: set[CrashKey] = field(default_factory=set)
    measures: Measures = field(default_factory=Measures)
    """Of the batch, in a trial of `Step.BATCH`."""
    origin_of_values: list[str] = field(default_factory=list)
    """Sentences on the keys of the batch that a crash in the model is about."""

    def compared_with(self, crash: RecordedCrash) -> Result:
        if crash.key in self.crashes:
            return Result.FAILS
        return Result.UNCLEAR if self.crashes else Result.WORKS


class _EndOfTrial(BaseException):
    """Leaves the runner's loop."""


@dataclass(frozen=True)
class Trial:
    rehearsal: Rehearsal
    step: Step
    scale: Scale
    crash: RecordedCrash | None = None
    """The one to reproduce. The trial takes the samples that it came with."""

    @property
    def work(self) -> int:
        datasets = vars(self.rehearsal.context).get("datasets")
        return self.step + len(getattr(datasets, "val", None) or ()) // _IMAGES_PER_UNIT_OF_WORK

    def run(self, values: dict[str, Any] | None = None, *, traces: bool = False) -> Outcome:
        """`values` take the place of the config's. `traces` follows the batch through the model."""
        shared, outcome = self.rehearsal, Outcome()
        cfg = make_config(values or plain(shared.root.values), shared.cfg.filename, shared.cfg.text)
        collector, context = FindingCollector(cfg, stops_at_first_crash=True), copy(shared.context)
        context.not_tested = collector.not_tested
        scale = replace(self.scale, long_side=None) if self.step is Step.SAMPLES else self.scale
        attempt = Attempt(shared, scale, cfg, context, collector)
        try:
            with _as_trial(scale):
                self._take_step(attempt, outcome, traces)
        except _EndOfTrial:
            pass
        except (Exception, SystemExit) as error:
            log_traceback("A trial crashed.")
            outcome.crashes.add(crash_key(as_fault(error)))
        finally:
            attempt.release_runner()
        return outcome

    def _take_step(self, attempt: Attempt, outcome: Outcome, traces: bool) -> None:
        attempt.prepare_data()
        if self.step is Step.SAMPLES:
            self._drawn_again(attempt)
            return
        if not self.rehearsal.scripted:
            for build_hook in framework().build_config_hooks(attempt.cfg, self.rehearsal.device):
                build_hook()
        runner = attempt.prepare_runner()
        if self.step is Step.BUILD:
            return

        def on_crash(crash: Crash) -> None:
            key = crash_key(crash.error)
            # Any other may be due to the steps that are dry or left out.
            if crash.is_certain or (self.crash and key == self.crash.key):
                outcome.crashes.add(key)
                raise _EndOfTrial

        schedule = Schedule.of(attempt.root, self.rehearsal.schedule.steps_per_epoch)
        plan = plan_for(runner, attempt.root, schedule)
        hooks: list[EngineHook] = [attempt.new_recorder()]
        if self.step is Step.BATCH:
            goes_back = self.crash is not None and self.crash.is_past_the_loss
            hooks.append(_OneBatch(self._drawn_again(attempt), outcome, attempt, traces, goes_back))
        last = [self.crash.step] if self.crash and self.crash.step is not None else []
        way = plan.thinned(step - back for step in last for back in (0, 1))
        steps = {Step.EVALUATION: [], Step.BATCH: [0]}.get(self.step, way)
        if self.step is Step.HOOKS:
            earlier = self.rehearsal.counted.first_pass
            runner.follow(plan.only(steps, real=()), on_crash, hooks, earlier=earlier)
            return
        runner.follow(plan.only(steps, real=[0, *last]), on_crash, hooks)
        runner.evaluate_unless_done()

    def _drawn_again(self, attempt: Attempt) -> Any:
        """The batch of the crash, or else a typical one, through this trial's pipelines."""
        context, draws = attempt.context, self.crash and self.crash.draws
        if self.crash is None and self.rehearsal.has_datasets:
            draws = context.pipelines.typical_draws
        if not draws or not hasattr(attempt, "datasets"):
            return None
        if self.crash and self.step is Step.BATCH and not self.scale.has_few_boxes:
            size = batch_size(attempt.root)  # It was shrunk too.
            repeated = islice(
                cycle(draws.indexes_and_seeds), max(size, len(draws.indexes_and_seeds))
            )
            draws = replace(draws, indexes_and_seeds=tuple(repeated))
        real, small = (getattr(one, draws.split) for one in (context.datasets, attempt.datasets))
        lend_pipelines(outermost(attempt.root, draws.split), small, real)
        return redraw(real, draws)


def recurs_at_real_size(rehearsal: Rehearsal, crash: RecordedCrash, scale: Scale) -> bool:
    """Whether one step at the real size shows that shrinking has not caused a crash."""
    real = replace(rehearsal.real_size, keeps_weights_names=scale.keeps_weights_names)
    if crash.finding.code != "crash":  # It is about values, and not about shapes.
        real = replace(real, computes_features=True)
    elif real.computes_features:  # Retries at smaller sizes are quicker.
        return False
    step = next(one for one in steps_to_reproduce(crash) if one is not Step.HOOKS)
    return crash.key in Trial(rehearsal, step, real, crash).run().crashes


def losses_at_real_size(rehearsal: Rehearsal, scale: Scale) -> dict[str, float] | None:
    """Nothing if `scale` has not shrunk the images, and None if they cannot be known."""
    if not rehearsal.is_shrunk_at(scale):
        return {}
    if rehearsal.options.on_all_ranks:
        return None
    outcome = Trial(
        rehearsal, Step.BATCH, replace(rehearsal.real_size, computes_features=True)
    ).run()
    return None if outcome.crashes else outcome.measures.losses


@contextmanager
def _as_trial(scale: Scale) -> Iterator[None]:
    """What is logged in a trial, or what the virtual GPU notices, is not about the user's run."""
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        if gpu := active_gpu():
            stack.callback(gpu.precision.findings.update, dict(gpu.precision.findings))
            stack.callback(gpu.precision.findings.clear)
            if not scale.computes_features:
                stack.enter_context(MemoryCounter(gpu, lambda: "a trial"))
        yield


@dataclass
class _OneBatch(EngineHook):
    """Takes one batch forward and back, once the hooks have prepared the first step."""

    batch: Any
    """If it is None, the first step's is taken."""
    outcome: Outcome
    attempt: Attempt
    traces: bool
    needs_gradients: bool

    def before_real_step(self, runner: Any) -> None:
        model, tracer = runner.detector, BatchTracer()
        batch = runner.wrapped_model.unpack(deepcopy(self.batch or runner.data_batch))
        tracer.note_batch(batch)
        try:
            with measured(model, batch, self.outcome.measures), ExitStack() as stack:
                if self.traces:
                    stack.enter_context(tracer)
                loss = runner.loss_of(batch)
            self._require_finite(runner)
            if runner.can_be_probed and self.needs_gradients:
                loss.backward()
                self._require_finite(runner)
        except Exception as error:
            if self.traces and self.attempt.rehearsal.has_datasets:
                provenance = self.attempt.context.pipelines.train.provenance
                self.outcome.origin_of_values += tracer.explain_crash(error, provenance)
            raise
        raise _EndOfTrial

    def _require_finite(self, runner: Any) -> None:
        if self.attempt.scale.computes_features:  # Otherwise, its numbers are made up.
            require_finite(runner, self.outcome.measures.losses)
