"""The stages of a rehearsal, in order.

Each stage does a part of what the real run will do, and returns the findings of the checks that
are registered for that part. A crash on the way goes straight to the collector.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from odet.checks import run_checks
from odet.checks.data.configured import read_configured
from odet.checks.data.report import DecodingBudget
from odet.checks.model.gpu_memory import MemoryPrediction
from odet.checks.pipeline.samples import SampleView
from odet.checks.pipeline.sampling import record_pipelines
from odet.checks.records import EvaluationRecord, Monitors, ResumeRecord, TrainingRecord
from odet.checks.requirements import require_class_lists, require_trainable, require_usable
from odet.config.budgets import budgets_of
from odet.config.load import Loaded
from odet.config.settings import scale_learning_rate
from odet.config.splits import missing_paths, used_splits
from odet.data.built_datasets import built_sources, label_names
from odet.data.images import CACHE_FILE, users_cache
from odet.diagnostics.findings import Finding, OdetError, UsageError
from odet.diagnostics.tracebacks import first_cause, log_traceback
from odet.distributed.ranks import from_main, is_main
from odet.engine.speed.precision import uses_fp16
from odet.framework import framework
from odet.inference.export import require_exportable
from odet.project.notes import take_notes
from odet.rehearsal import omissions, script
from odet.rehearsal.augmented import augmented_images
from odet.rehearsal.blame import Search, explain_crashes
from odet.rehearsal.collector import FindingCollector
from odet.rehearsal.comparison import compare_with_relative
from odet.rehearsal.data import ASSUMED_STEPS_PER_EPOCH, choose_data
from odet.rehearsal.fast_forward.plan import Schedule, plan_for
from odet.rehearsal.fast_forward.recording import StateRecorder
from odet.rehearsal.full_size import take_full_size_steps, unpredictable
from odet.rehearsal.model_probes import HardBatches, ModelRecorder
from odet.rehearsal.overfit import overfit_one_batch
from odet.rehearsal.report import Report
from odet.rehearsal.retry import CrashListener, best_attempt
from odet.rehearsal.shrink import Scale
from odet.rehearsal.state import Attempt, Rehearsal, started
from odet.rehearsal.trials import losses_at_real_size, recurs_at_real_size
from odet.reporting.terminal import progress_counter, say
from odet.runtime.options import Options
from odet.storage.checkpoints import Checkpoint
from odet.storage.loading import absent_weights_skipped
from odet.training.folder import RunFolder
from odet.training.start import refuse_to_lose_a_run
from odet.virtual_gpu.device import is_virtual
from odet.virtual_gpu.placement import GpuError

State = TypeVar("State", Rehearsal, Attempt)
_EXPLAIN_A_FIRST_STEP = ("bad-normalisation", "miswired", "odd-loss", "pipeline-mismatch/observed")
_CROWDED = 400
"""From this many boxes on one image, an assigner may need gigabytes."""


def rehearse(
    loaded: Loaded,
    options: Options,
    run_folder: Path,
    collector: FindingCollector,
    report: Report,
    scripted: script.ScriptedRun | None = None,
) -> None:
    """Run every stage. The findings go to `collector`, and what only the page shows to `report`."""
    at_full_size = (check_config, check_data, check_pipelines)
    shrunk = (build, train, evaluate, checkpoint, confirm_hook_crashes, resume, overfit)

    with started(loaded, options, run_folder, collector, report) as rehearsal:
        rehearsal.scripted, rehearsal.context.runs_script = scripted, scripted is not None
        if not _run_stages(at_full_size, rehearsal):
            return

        def run_attempt(scale: Scale, on_crash: CrashListener) -> Attempt:
            with rehearsal.new_attempt(scale, on_crash) as attempt:
                _run_stages(shrunk, attempt)
            return attempt

        attempt, notes = best_attempt(
            run_attempt,
            budgets_of(rehearsal.root).image_side,
            lambda crash, scale: recurs_at_real_size(rehearsal, crash, scale),
        )
        rehearsal.counted = attempt
        collector.merge(attempt.collector)
        collector.add(notes)
        report.learning_rates = sorted(attempt.learning_rates.items())
        _run_stages([find_causes], rehearsal)
        if not (attempt.collector.has_errors or scripted):
            _run_stages([memory], rehearsal)
        validates = rehearsal.has_datasets and rehearsal.context.datasets.val is not None
        collector.add(omissions.skipped_stages(rehearsal.root, collector, validates=validates))


def _run_stages(stages: Iterable[Callable[[State], Iterable[Finding]]], state: State) -> bool:
    """Returns False if a stage crashed in a way that leaves the later ones nothing to work on."""
    try:
        for stage in stages:
            for finding in stage(state):
                state.collector.add([finding])
    except Exception as error:
        state.collector.add_crash(error)
        state.collector.not_tested("all that comes after the fault")
        return False
    return True


def check_config(rehearsal: Rehearsal) -> Iterator[Finding]:
    """Check the config as written, since the debug flags would hide many of its faults."""
    cfg, root = rehearsal.cfg, rehearsal.root
    yield from rehearsal.context.findings  # Those of loading it.
    findings = run_checks("config", rehearsal.context)
    if rehearsal.scripted:  # What a config must have, and what reads it, is up to the script.
        yield from (finding for finding in findings if finding.code != "unread-setting")
        for line in script.LIMITS:
            rehearsal.context.not_tested(line)
        return
    yield from findings
    require_trainable(root, used_splits(cfg))
    require_class_lists(root, used_splits(cfg))
    scale_learning_rate(root, rehearsal.options.world_size or 1)
    for build_hook in framework().build_config_hooks(cfg, rehearsal.device):
        with rehearsal.collector.catching_crashes():
            build_hook()
    if is_main():
        yield from _refusal_of_run_folder(rehearsal)


def _refusal_of_run_folder(rehearsal: Rehearsal) -> Iterator[Finding]:
    """The real run may refuse its folder. That is only a note, because a flag can mend it."""
    folder = RunFolder(rehearsal.context.run_folder, rehearsal.root)
    try:
        refuse_to_lose_a_run(folder, rehearsal.root, overwrite=rehearsal.options.overwrite)
    except UsageError:
        raise
    except OdetError as refusal:
        yield replace(refusal.finding, severity="note")


def check_data(rehearsal: Rehearsal) -> Iterator[Finding]:
    """Check every annotation that is on this machine, and as many images as the budget allows."""
    context, root = rehearsal.context, rehearsal.root
    rehearsal.collector.enter("data")
    if root.get("no_data_checks"):
        context.not_tested("the annotations and images: their checks are switched off")
        return

    def on_rank_zero() -> tuple[list[Finding], list[str]]:
        here = [split for split in used_splits(rehearsal.cfg) if not missing_paths(root, split)]
        caches = [rehearsal.debug_folder / CACHE_FILE, users_cache()]
        budget = DecodingBudget.within(budgets_of(root), caches, progress_counter)
        context.data = read_configured(
            root, rehearsal.cfg.filename, here, budget, runs_script=context.runs_script
        )
        findings = run_checks("data", context)
        data = vars(context).pop("data")  # A large split's annotations take gigabytes.
        if data.files:
            say(f"Checked the annotations, and {len(data.facts):,} of {len(data.files):,} images.")
        return findings, data.untested

    with rehearsal.collector.catching_crashes():
        findings, untested = from_main(on_rank_zero)
        yield from findings
        for line in untested:
            context.not_tested(line)


def check_pipelines(rehearsal: Rehearsal) -> Iterator[Finding]:
    """Build the datasets as the real run does, and send samples through their pipelines."""
    cfg, root, context = rehearsal.cfg, rehearsal.root, rehearsal.context
    if cfg.get("seed") is None:
        root.set("seed", 0)  # A real run draws one. A rehearsal should find the same each time.
    has_training_data = choose_data(root, used_splits(cfg), rehearsal.scratch, rehearsal.collector)
    with rehearsal.collector.catching_crashes():
        if rehearsal.scripted:
            datasets, steps = rehearsal.scripted.full_size_data(root, cfg, rehearsal.work_dir)
            require_usable(datasets)
        else:
            require_usable(datasets := framework().build_datasets(cfg))
            ranks = 0, context.world_size or 1
            steps = (
                len(framework().build_loader(cfg, "train", datasets.train, ranks))
                if has_training_data
                else 0
            )
        if has_training_data:
            context.steps_per_epoch = steps
        for source in built_sources(datasets.train):
            framework().limit_redraws(source)
        context.datasets = datasets
        context.pipelines = record_pipelines(root, context)
        rehearsal.report.images = augmented_images(context.pipelines, label_names(datasets.train))
        rehearsal.has_datasets = True
        yield from run_checks("pipeline", context)
    schedule = Schedule.of(root, context.steps_per_epoch or ASSUMED_STEPS_PER_EPOCH)
    rehearsal.schedule = schedule
    rehearsal.report.steps_per_epoch = schedule.steps_per_epoch if schedule.epochs else None


def build(attempt: Attempt) -> Iterator[Finding]:
    """Shrink the config, and build from it the small datasets, the model and the runner."""
    shared, root, context = attempt.rehearsal, attempt.root, attempt.context
    attempt.collector.enter("data")
    attempt.prepare_data()
    attempt.collector.enter("build")
    runner = attempt.prepare_runner()
    for line in omissions.limits_of(root, shared.device, shared.options):
        # `odet run` does not have the flags that these name.
        context.not_tested(line.partition(": --")[0] if shared.scripted else line)
    runner.logger.info("%s\n%s", runner.meta["env_info"], runner.meta["config"])
    context.runner, context.running_config = runner, root
    yield from take_notes()
    with absent_weights_skipped(attempt.go_without):  # A check may build the model again.
        findings = run_checks("build", context)
    yield from findings
    with attempt.collector.catching_crashes():
        require_exportable(context.config, context.model)


def train(attempt: Attempt) -> Iterator[Finding]:
    """Take the runner through the whole schedule. It evaluates and saves on the way."""
    shared, context, collector = attempt.rehearsal, attempt.context, attempt.collector
    runner, batches = attempt.runner, None
    if not runner.train_loader.takes_any_images:
        context.not_tested("the model on hard images: the project has its own way to make batches")
    elif shared.has_datasets and runner.can_be_probed:
        batches = HardBatches(context, attempt.root, attempt.datasets, attempt.scale.batch_size)
    elif not runner.can_be_probed:
        context.not_tested("the model on hard images: it makes its own backward passes")
    plan, monitors = plan_for(runner, attempt.root, shared.schedule), Monitors(runner)

    def check_weights() -> None:  # Not sooner, because a hook may replace what was loaded.
        collector.add(run_checks("weights", context))

    model = ModelRecorder(runner, batches, monitors, collector, before_first_step=check_weights)
    attempt.recorder = attempt.new_recorder(on_first_checkpoint=attempt.open_checkpoint)
    recorders = model, attempt.saved_state, attempt.recorder

    collector.enter("train")
    first = attempt.first_pass = runner.follow(plan, attempt.hook_crashes.add, recorders, monitors)
    attempt.learning_rates = attempt.recorder.learning_rates
    for line in first.untested():
        context.not_tested(line)
    context.training = TrainingRecord(
        model=model.finish(),
        monitors=monitors,
        learning_rates=attempt.learning_rates,
        hook_stages_seen=first.hook_stages_seen,
        metrics=first.results.metrics,
        unseen_by_workers=first.unseen_by_workers,
        saved_files=shared.saved_files,
        losses_at_real_size=lambda: losses_at_real_size(shared, attempt.scale),
    )
    attempt.measures = context.training.model.measures
    yield from run_checks("train", context)


def evaluate(attempt: Attempt) -> Iterator[Finding]:
    """Try the two cases that an untrained model never gives: no detections, and perfect ones."""
    runner, context = attempt.runner, attempt.context
    runner.evaluate_unless_done()
    if runner.evaluation_hook is None or not (attempt.first_pass.results.metrics and is_main()):
        return
    attempt.collector.enter("evaluate")
    datasets = context.datasets if attempt.rehearsal.has_datasets else attempt.datasets
    context.evaluation = EvaluationRecord(datasets.val, attempt.recorder.first_result)
    yield from run_checks("evaluate", context)


def checkpoint(attempt: Attempt) -> Iterator[Finding]:
    if attempt.checkpoint is not None:
        attempt.collector.enter("checkpoint")
        yield from run_checks("checkpoint", attempt.context)


def confirm_hook_crashes(attempt: Attempt) -> Iterable[Finding]:
    """A hook may have crashed only because steps were skipped. Go there again with real steps."""
    attempt.release_runner()
    if attempt.hook_crashes.has_unconfirmed:
        runner = attempt.build_runner_at_start()
        attempt.collector.enter("train")
        attempt.hook_crashes.confirm(runner, attempt.first_pass, attempt.new_recorder())
    return ()  # A confirmed crash has gone to the collector.


def resume(attempt: Attempt) -> Iterator[Finding]:
    """Have a new runner take over from the first checkpoint, and compare it with the first run."""
    first, context = attempt.first_pass, attempt.context
    if attempt.checkpoint is None:
        context.not_tested("resuming: odet saw no checkpoint being saved")
        return
    attempt.collector.enter("resume")
    record = context.resuming = ResumeRecord(attempt.saved_state.state, attempt.learning_rates)
    _resume_from_first_checkpoint(attempt, attempt.checkpoint, record)
    attempt.collector.enter("resume")
    # Once a hook has added layers or parameter groups, a checkpoint may fit no new runner.
    if first.has_changed_structure and first.results.file and not record.crash:
        _load_last_checkpoint(attempt, first.results.file, record)
    if record.crash:
        attempt.collector.fail_stage()
    yield from run_checks("resume", context)
    attempt.release_runner()


def _resume_from_first_checkpoint(attempt: Attempt, saved: Checkpoint, into: ResumeRecord) -> None:
    first, runner = attempt.first_pass, attempt.build_runner()
    steps = [step for step in first.visited_steps if step >= saved.progress.iter]
    # The framework's hooks are known to resume well. The user's may miss something at any step.
    plan = first.plan.only(steps if first.has_user_hooks else steps[:1], real=steps[:1])
    state, recorder = StateRecorder(), attempt.new_recorder()
    on_crash = attempt.hook_crashes.after_resume(into)
    runner.follow(plan, on_crash, (state, recorder), resume_from=saved, earlier=first)
    into.resumed_state, into.resumed_learning_rates = state.state, recorder.learning_rates
    attempt.context.runner = runner


def _load_last_checkpoint(attempt: Attempt, file: Path, into: ResumeRecord) -> None:
    attempt.release_runner()
    runner = attempt.build_runner()
    attempt.context.runner = runner
    try:
        runner.resume_opened(Checkpoint.read(file))
    except Exception as error:
        log_traceback()
        into.crash = attempt.collector.describe(error, "With its last checkpoint.")
        into.crashed_on_last_checkpoint = True


def overfit(attempt: Attempt) -> Iterator[Finding]:
    """With `--overfit`, see whether a new model can learn one batch by heart."""
    if attempt.rehearsal.options.overfit and not attempt.collector.has_errors:
        attempt.collector.enter("overfit")
        runner = attempt.build_runner_at_start(fast_forwards=False)
        yield overfit_one_batch(runner, budgets_of(attempt.root).overfit_steps, attempt.collector)


def find_causes(rehearsal: Rehearsal) -> Iterator[Finding]:
    """Undo the user's changes in trials, to explain a crash or an unusual first step."""
    collector, attempt = rehearsal.collector, rehearsal.counted
    if rehearsal.options.on_all_ranks or rehearsal.options.pdb:  # Neither can go on after a crash.
        return
    collector.enter("search")
    search = Search(rehearsal, budgets_of(rehearsal.root).search_work)
    if collector.has_errors:
        explain_crashes(search, attempt.scale)
    elif not collector.has_found(*_EXPLAIN_A_FIRST_STEP):
        yield from compare_with_relative(search, attempt.measures, attempt.scale)
    if search.has_run_out:
        collector.not_tested("the rest of the search for a cause (debug_config.search_work)")


def memory(rehearsal: Rehearsal) -> Iterator[Finding]:
    """Take steps at the real size, if GPU memory or fp16's range may be too small for them."""
    options, context, collector = rehearsal.options, rehearsal.context, rehearsal.collector
    if not (options.gpu_memory or _has_risk_at_full_size(rehearsal)):
        return
    collector.enter("memory" if options.gpu_memory else "train")
    synthetic = [split for split in used_splits(rehearsal.cfg) if rehearsal.is_synthetic(split)]
    try:
        context.memory = take_full_size_steps(
            rehearsal.cfg,
            rehearsal.scratch,
            world_size=options.world_size or 1,
            synthetic_splits=synthetic,
        )
    except Exception as error:
        if isinstance(first_cause(error), GpuError):
            raise
        log_traceback()
        yield unpredictable(error, is_wanted=bool(options.gpu_memory))
        return
    for finding in context.memory.findings:
        spoils_loss = finding.cause.endswith("/overflow") and not context.memory.has_finite_loss
        yield replace(finding, severity="error") if spoils_loss else finding
    context.card_gb = options.gpu_memory
    yield from run_checks("memory", context)
    if options.gpu_memory:
        rehearsal.report.gpu_memory = MemoryPrediction(context.memory, options.gpu_memory)
        if "train" in synthetic:
            context.not_tested("GPU memory with your own images: COCO's extremes stood in")


def _has_risk_at_full_size(rehearsal: Rehearsal) -> bool:
    if not is_virtual(rehearsal.device) or rehearsal.options.on_all_ranks:
        return False
    boxes = (len(SampleView.of(one).corners) for _, one in rehearsal.context.pipelines.samples)
    return uses_fp16(rehearsal.root, rehearsal.device) or max(boxes, default=0) >= _CROWDED
