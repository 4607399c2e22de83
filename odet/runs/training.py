"""A real training run: settle the config, decide how to start, build, run."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from mmcv import Config

from odet.checks.config import check_savable, require_trainable
from odet.checks.data.configured import check_configured
from odet.checks.datasets import require_data, require_usable
from odet.checks.model.weights import check_initial_weights
from odet.checks.resumed import check_resumed
from odet.checks.settings import check_schedule, check_settings
from odet.checks.space import check_run_space, check_space
from odet.cluster.devices import refuse_job_without_gpu
from odet.cluster.launchers import world_size
from odet.cluster.odps import check_on_bucket, on_bucket
from odet.cluster.ranks import from_main, is_main, meet
from odet.cluster.signals import sigterm
from odet.config.extras import extras_of
from odet.config.load import Loaded
from odet.config.outputs import CheckpointFiles, output_folders
from odet.config.sections import Section
from odet.config.settings import DEBUG_FOLDER, scale_learning_rate
from odet.data.remembering import forget_folders
from odet.debug.confine import confine_outputs
from odet.debug.effects import apply_flags, has_cut_data
from odet.engine.build import build_runner
from odet.engine.datasets import build_datasets, used_splits
from odet.engine.runner import Runner
from odet.engine.seeding import draw_seed
from odet.engine.speed.fast_pipeline import check_fast_loader
from odet.engine.state import least_checkpoint_size
from odet.findings import Finding, OdetError, UsageError
from odet.flags import on_odps
from odet.reporting.log import logging_to
from odet.reporting.terminal import say
from odet.runs.driving import cause_of, drive
from odet.runs.exporting import require_exportable
from odet.runs.folder import RunFolder, workspace_for
from odet.runs.gate import Gate
from odet.runs.mirror import BACKLOG
from odet.runs.options import Options
from odet.runs.profiling import profiling
from odet.runs.result_file import find_checkpoint, record_early_failure
from odet.runs.session import ending_together, real_session, timestamp
from odet.runs.start import Start, compare_experiments, decide_start, explain_finished


def run_training(loaded: Loaded, name: str, options: Options) -> Path:
    """Train to the end of the schedule, and return the run folder."""
    cfg, root = loaded.cfg, Section.of(loaded.cfg)
    if options.device is None:
        refuse_job_without_gpu()
    with real_session(cfg, options) as device:
        gate = _check_config(loaded, options)
        path = _settle_config(cfg, name, options)
        gate.report([*check_on_bucket(path), *check_savable(cfg)])
        require_data(root, used_splits(cfg))
        with (
            sigterm.handled(),
            workspace_for(path, CheckpointFiles.of(path, root)) as workspace,
            ending_together(cfg),
        ):
            folder = RunFolder(path, root, workspace)
            outcome = _train_in(folder, cfg, name, device, options, gate)
        meet()  # Only now is every rank's work published.
        if outcome is not None:
            say(f"{outcome} Run folder: {path}", "bold green")
    return path


def _train_in(
    folder: RunFolder, cfg: Config, name: str, device: torch.device, options: Options, gate: Gate
) -> str | None:
    """Returns how the training went, if there was any to do."""
    with sigterm.raising():
        # Only rank 0 need see the folder: the others get the checkpoint from it.
        start = from_main(
            lambda: decide_start(folder, Section.of(cfg), overwrite=options.overwrite)
        )
        # A run that goes on by itself has passed the checks, and must not be held up by newer ones.
        goes_on = start.is_automatic and bool(start.checkpoint or start.is_finished)
        gate.release(may_stop=not goes_on)
        gate.report(start.findings)
        if start.checkpoint and not start.is_automatic:
            gate.report(check_resumed(start.checkpoint, gate.as_written))
        _settle_seed(cfg, start)
        if start.is_finished:
            explain_finished(folder, start, Section.of(cfg))
            return None
        stamp = timestamp()
    with logging_to(folder.local / f"{stamp}.log", cfg.get("log_level", "INFO")):
        with sigterm.raising(), _recording_failure(folder, cfg, name, start):
            if not (goes_on or cfg.get("no_data_checks")):
                gate.report(from_main(lambda: _check_annotations(cfg)))
            runner = _build(folder, cfg, device, start, gate)
            if start.checkpoint is None and cfg.get("load_from"):
                gate.report(check_initial_weights(Section.of(cfg), runner.model.module))
            if not goes_on:
                require_exportable(Section.of(cfg), runner.model.module)
            steps = len(runner.train_loader)
            gate.report(check_schedule(gate.as_written, steps), may_stop=not goes_on)
        runner.timestamp = stamp
        with profiling(runner, options.profile, folder.local, extras_of(Section.of(cfg)).max_iters):
            if is_main():
                gate.report(_check_space(folder, cfg, runner))
                _make_room(folder, start, stamp, options)
            meet()
            del start  # Its checkpoint may be gigabytes.
            return drive(runner, cfg, name, folder)


@contextmanager
def _recording_failure(folder: RunFolder, cfg: Config, name: str, start: Start) -> Iterator[None]:
    """Tell whoever follows the run, unless the result file is another run's."""
    try:
        yield
    except Exception as error:
        is_another = isinstance(error, OdetError) and error.finding.code == "run-changed"
        if is_main() and not is_another and (start.is_automatic or not folder.checkpoints()):
            record_early_failure(folder.local, name, error, cause_of(error, cfg))
        raise


def _check_config(loaded: Loaded, options: Options) -> Gate:
    """Judge the config as written, before flags and scaling change it."""
    require_trainable(Section.of(loaded.cfg), used_splits(loaded.cfg))
    if options.world_size not in (None, world_size()):
        raise UsageError(
            f"This run has {world_size()} device(s).",
            where=f"--world-size {options.world_size}",
            remedy="The flag states a fact for a rehearsal. Start more ranks with --nproc.",
        )
    gate = Gate(loaded, strict=options.strict)
    gate.hold([*loaded.findings, *check_settings(loaded, world_size())])
    if not (loaded.cfg.get("auto_resume") or on_odps()):  # Otherwise the run folder decides.
        gate.release(may_stop=True)
    return gate


def _settle_config(cfg: Config, name: str, options: Options) -> Path:
    """Make `cfg` the config that runs: flags applied, rate scaled. Returns the run folder."""
    root = Section.of(cfg)
    apply_flags(root)
    scale_learning_rate(root, world_size())
    cfg.work_dir = str(options.run_folder(name, cfg.get("work_dir")))
    for hook, setting in output_folders(root):
        hook.set(setting, str(on_bucket(Path(hook.get(setting)))))
    if has_cut_data():
        confine_outputs(root, Path(cfg.work_dir, DEBUG_FOLDER))
    return Path(cfg.work_dir)


def _settle_seed(cfg: Config, start: Start) -> None:
    if cfg.get("seed") is None:
        recorded = start.checkpoint.meta.get("seed") if start.checkpoint else None
        cfg.seed = from_main(draw_seed) if recorded is None else int(recorded)


def _build(
    folder: RunFolder, cfg: Config, device: torch.device, start: Start, gate: Gate
) -> Runner:
    data = build_datasets(cfg)
    forget_folders()
    require_usable(data)
    gate.report(check_fast_loader(Section.of(cfg), data.by_split()))
    runner = build_runner(cfg, data, device, folder.workspace.twin)
    if start.checkpoint is not None:
        say(f"Resuming from {start.checkpoint.name}.")
        compare_experiments(start.checkpoint, runner.settings, must_match=start.is_automatic)
        runner.resume_opened(start.checkpoint)
    elif cfg.get("load_from"):
        cfg.load_from = find_checkpoint(cfg.load_from)
        runner.load_checkpoint(cfg.load_from)
    return runner


def _check_annotations(cfg: Config) -> list[Finding]:
    return check_configured(Section.of(cfg), cfg.filename, used_splits(cfg), opening=None).findings


def _check_space(folder: RunFolder, cfg: Config, runner: Runner) -> list[Finding]:
    root = Section.of(cfg)
    with_optimizer = root.get("checkpoint_config", {}).get("save_optimizer", True)
    size = least_checkpoint_size(runner.model, runner.optimizers.values() if with_optimizer else ())
    findings = check_run_space(folder.path, root, size, len(runner.train_loader))
    if runner.is_mirrored:
        remedy = "They wait there for the bucket. Set TMPDIR to a larger local disk."
        findings += check_space(Path(tempfile.gettempdir()), size, BACKLOG + 1, remedy)
    return findings


def _make_room(folder: RunFolder, start: Start, stamp: str, options: Options) -> None:
    """Only once the run is built, so that a config with a fault costs nothing."""
    if options.overwrite:
        folder.clear()
    named = None if start.is_automatic else start.checkpoint
    if named and (place := folder.set_aside(named, stamp)):
        say(f"The checkpoints that this run replaces are now in {place}.", "yellow")
