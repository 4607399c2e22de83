"""A real training run: settle the config, decide how to start, build, run."""

import time
from collections.abc import Iterable
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
from mmcv import Config

from odet.checks.config import check_savable, require_trainable
from odet.checks.crashes import diagnose
from odet.checks.data import check_datasets, require_data
from odet.cluster.devices import from_all_ranks, refuse_job_without_gpu
from odet.cluster.launchers import rank, world_size
from odet.cluster.odps import check_on_bucket, find_on_bucket
from odet.config.load import Loaded
from odet.config.sections import Section
from odet.config.settings import DEBUG_FOLDER, scale_learning_rate
from odet.debug.confine import confine_outputs
from odet.debug.effects import DATA_CUTTING_FLAGS, apply_flags
from odet.engine.build import build_runner
from odet.engine.datasets import build_datasets, used_splits
from odet.engine.runner import CHECKPOINT_PRIORITY, Runner
from odet.engine.seeding import draw_seed
from odet.findings import Finding, OdetError, UsageError
from odet.flags import flags_on
from odet.reporting.log import logging_to
from odet.reporting.progress import ProgressHook, progress_bars
from odet.reporting.terminal import say, show_finding
from odet.runs.files import claimed, make_writable_folder, write_text
from odet.runs.folder import RunFolder
from odet.runs.options import Options
from odet.runs.result import LABELS_FILE, ResultHook
from odet.runs.session import real_session, timestamp
from odet.runs.start import Start, compare_experiments, decide_start, explain_finished


def run_training(loaded: Loaded, name: str, options: Options) -> Path:
    """Train to the end of the schedule, and return the run folder."""
    cfg = loaded.cfg
    if options.device is None:
        refuse_job_without_gpu()
    with real_session(cfg, options) as device:
        folder = _settle_config(cfg, name, options)
        _report([*loaded.findings, *check_on_bucket(folder.path), *check_savable(cfg)], options)
        require_data(Section.of(cfg), used_splits(cfg))
        make_writable_folder(folder.path)
        with claimed(folder.path) if rank() == 0 else nullcontext():
            _train_in(folder, cfg, name, device, options)
    return folder.path


def _train_in(
    folder: RunFolder, cfg: Config, name: str, device: torch.device, options: Options
) -> None:
    start = decide_start(folder, Section.of(cfg), overwrite=options.overwrite)
    _report(start.findings, options)
    _settle_seed(cfg, start)
    if start.is_finished:
        explain_finished(folder, start, Section.of(cfg))
        return
    stamp = timestamp()
    with logging_to(folder.path / f"{stamp}.log", cfg.get("log_level", "INFO")):
        runner = _build(cfg, device, start, options)
        runner.timestamp = stamp
        _make_room(folder, start, stamp, options)
        _run(runner, cfg, name, folder)


def _settle_config(cfg: Config, name: str, options: Options) -> RunFolder:
    """Make `cfg` the config that runs: flags applied, rate scaled, folder chosen."""
    root = Section.of(cfg)
    require_trainable(root, used_splits(cfg))
    if options.world_size not in (None, world_size()):
        raise UsageError(
            f"This run has {world_size()} device(s).",
            where=f"--world-size {options.world_size}",
            remedy="The flag states a fact for a rehearsal. Start more ranks with torchrun.",
        )
    apply_flags(root)
    scale_learning_rate(root, world_size())
    cfg.work_dir = str(options.run_folder(name, cfg.get("work_dir")))
    if set(flags_on()).intersection(DATA_CUTTING_FLAGS):
        confine_outputs(root, Path(cfg.work_dir, DEBUG_FOLDER))
    return RunFolder(Path(cfg.work_dir), root)


def _settle_seed(cfg: Config, start: Start) -> None:
    if cfg.get("seed") is None:
        recorded = start.checkpoint.meta.get("seed") if start.checkpoint else None
        cfg.seed = from_all_ranks(draw_seed() if recorded is None else int(recorded))[0]


def _build(cfg: Config, device: torch.device, start: Start, options: Options) -> Runner:
    data = build_datasets(cfg)
    _report(check_datasets(Section.of(cfg), data), options)
    runner = build_runner(cfg, data, device)
    if start.checkpoint is not None:
        say(f"Resuming from {start.checkpoint.name}.")
        compare_experiments(start.checkpoint, runner.settings, must_match=start.is_automatic)
        runner.resume(start.checkpoint.name)
    elif cfg.get("load_from"):
        runner.load_checkpoint(find_on_bucket(cfg.load_from))
    return runner


def _make_room(folder: RunFolder, start: Start, stamp: str, options: Options) -> None:
    """Only once the run is built, so that a config with a fault costs nothing."""
    from_all_ranks(None)  # Every rank has read the folder before rank 0 changes it.
    if rank() != 0:
        return
    if options.overwrite:
        folder.clear()
    named = None if start.is_automatic else start.checkpoint
    if named and (place := folder.set_aside(named, f"replaced_{stamp}")):
        say(f"The checkpoints that this run replaces are now in {place}.", "yellow")


def _run(runner: Runner, cfg: Config, name: str, folder: RunFolder) -> None:
    config_file, log_file = folder.config_file(name), folder.path / f"{runner.timestamp}.log"
    result = ResultHook(folder.path, name, config_file, log_file)
    if runner.rank == 0:
        labels = enumerate(runner.meta["CLASSES"])
        write_text(config_file, runner.meta["config"])
        write_text(folder.path / LABELS_FILE, "".join(f"{n} {label}\n" for n, label in labels))
        runner.register_hook(result, CHECKPOINT_PRIORITY)
    runner.logger.info("%s\n%s", runner.meta["env_info"], runner.meta["config"])
    say(f"Training {name} on {_devices(runner)} with seed {cfg.seed}. Log: {log_file}", "bold")

    started = time.monotonic()
    try:
        with progress_bars() as bars:
            interval = (cfg.get("log_config") or {}).get("interval", 50)
            runner.register_hook(ProgressHook(bars, interval), "BELOW_NORMAL")
            runner.run_workflow()
    except BaseException as error:
        cause = str(diagnose(error, cfg)) if isinstance(error, Exception) else "It was stopped."
        if runner.rank == 0:
            result.fail(runner, error, cause)
        raise
    if runner.rank == 0:
        result.finish(runner)
    best = f" Best: {result.best['weights']}, {result.best['score']:.4f}." if result.best else ""
    elapsed = timedelta(seconds=round(time.monotonic() - started))
    say(f"Finished in {elapsed}.{best} Run folder: {folder.path}", "bold green")


def _devices(runner: Runner) -> str:
    device = runner.model.output_device
    return str(device) if runner.world_size == 1 else f"{runner.world_size} x {device.type}"


def _report(findings: Iterable[Finding], options: Options) -> None:
    for finding in findings:
        if options.strict and finding.severity == "warning":
            raise OdetError.of(finding)
        show_finding(finding)
