"""A real training run: settle the config, decide how to start, build, run."""

import time
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

import torch
from mmcv import Config

from odet.checks.config import require_trainable
from odet.checks.crashes import diagnose
from odet.checks.data import check_datasets, require_data
from odet.cluster.devices import from_all_ranks, refuse_job_without_gpu
from odet.cluster.launchers import world_size
from odet.config.load import Loaded
from odet.config.sections import Section
from odet.config.settings import DEBUG_FOLDER, differences, experiment_settings, scale_learning_rate
from odet.debug.confine import confine_outputs
from odet.debug.effects import DATA_CUTTING_FLAGS, apply_flags
from odet.engine.build import build_runner
from odet.engine.datasets import build_datasets, used_splits
from odet.engine.runner import CHECKPOINT_PRIORITY, Runner
from odet.engine.seeding import draw_seed
from odet.findings import Finding, OdetError, UsageError, some_of
from odet.flags import flags_on
from odet.reporting.log import logging_to
from odet.reporting.progress import ProgressHook, progress_bars
from odet.reporting.terminal import say, show_finding
from odet.runs.files import make_writable_folder, write_text
from odet.runs.folder import RunFolder, Start
from odet.runs.options import Options
from odet.runs.result import LABELS_FILE, ResultHook
from odet.runs.session import real_session, timestamp

_DIFFERENCES_SHOWN = 12


def run_training(loaded: Loaded, name: str, options: Options) -> Path:
    """Train to the end of the schedule, and return the run folder."""
    cfg = loaded.cfg
    if options.device is None:
        refuse_job_without_gpu()
    with real_session(cfg, options) as device:
        _report(loaded.findings, options)
        folder = _settle_config(cfg, name, options)
        start = folder.decide_start(overwrite=options.overwrite)
        if start.is_finished:
            say(f"{folder.path} holds a finished run: there is nothing to do.")
            return folder.path
        _report(start.findings, options)
        _settle_seed(cfg, start)
        _compare_with_checkpoint(cfg, start)
        make_writable_folder(folder.path)
        require_data(Section.of(cfg), used_splits(cfg))

        stamp = timestamp()
        with logging_to(folder.path / f"{stamp}.log", cfg.get("log_level", "INFO")):
            runner = _build(cfg, device, start, options)
            runner.timestamp = stamp
            _run(runner, cfg, name, folder, options)
    return folder.path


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


def _compare_with_checkpoint(cfg: Config, start: Start) -> None:
    if start.checkpoint is None:
        return
    say(f"Resuming from {start.checkpoint.name}.")
    if "settings" not in start.checkpoint.state:
        say("It is not odet's, so its settings cannot be compared with this config's.")
        return
    current = experiment_settings(Section.of(cfg), world_size())
    changes = differences(start.checkpoint.state["settings"], current)
    listing = some_of(changes, _DIFFERENCES_SHOWN, "\n  ")
    if changes and start.must_match:
        raise OdetError(
            f"The experiment has changed since this checkpoint:\n  {listing}",
            code="run-changed",
            where=start.checkpoint.name,
            remedy="Undo the change, go on regardless with --resume-from and this file, "
            "or use a new --work-dir.",
        )
    if changes:
        say(f"Changed since then, and now in force:\n  {listing}", "yellow")


def _build(cfg: Config, device: torch.device, start: Start, options: Options) -> Runner:
    data = build_datasets(cfg)
    _report(check_datasets(data), options)
    runner = build_runner(cfg, data, device)
    if start.checkpoint is not None:
        runner.resume(start.checkpoint.name)
    elif cfg.get("load_from"):
        runner.load_checkpoint(cfg.load_from)
    return runner


def _run(runner: Runner, cfg: Config, name: str, folder: RunFolder, options: Options) -> None:
    config_file, log_file = folder.config_file(name), folder.path / f"{runner.timestamp}.log"
    result = ResultHook(folder.path, name, config_file, log_file)
    from_all_ranks(None)  # Every rank has read the folder before rank 0 changes it.
    if runner.rank == 0:
        if options.overwrite:  # Not before: a config that fails to build costs nothing.
            folder.clear()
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
        if runner.rank == 0:
            result.fail(runner, error, str(diagnose(error, cfg)))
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
