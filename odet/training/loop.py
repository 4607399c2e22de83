"""Run the training loop to its end, and then export the model and write the report."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from odet.checks.crashes import diagnose
from odet.config.extras import SPEED_SWITCHES, extras_of
from odet.config.keys import keys
from odet.config.sections import Section
from odet.data.names import printable
from odet.diagnostics.tracebacks import log_traceback
from odet.distributed.ranks import from_main, is_main, on_stuck_exit
from odet.distributed.signals import Preempted, is_stop
from odet.engine.debug_flags import has_cut_data
from odet.engine.hooks import EngineHook
from odet.engine.runner import CHECKPOINT_PRIORITY, Runner
from odet.engine.speed.precision import half_type
from odet.framework import Config
from odet.inference.commands import EXPORT_FOLDER
from odet.inference.export import export
from odet.reporting.run_page import write_report
from odet.reporting.terminal import progress_bars, say, show_finding
from odet.runtime.session import ending_together
from odet.storage.checkpoints import Checkpoint, load_weights, write_checkpoint
from odet.storage.files import write_text
from odet.storage.result_file import LABELS_FILE
from odet.training.analysis import AnalysisHook
from odet.training.folder import RunFolder
from odet.training.hooks import InterimCheckpointHook, ProgressHook, UploadHook
from odet.training.overwriting import OverwritingHook
from odet.training.result import ResultHook

FINAL_FILE = "final.pth"


def run_loop(runner: Runner, cfg: Config, name: str, folder: RunFolder, *, overwrites: bool) -> str:
    """Train, record how the run ended, and return a line that sums it up."""
    config_file, log_file = folder.config_file(name), folder.path / f"{runner.timestamp}.log"
    keeps_best = any(getattr(hook, "save_best", None) for hook in runner.hooks)
    loads_best = extras_of(Section.of(cfg)).load_best_model_at_end and not cfg.get("no_validate")
    analysis = AnalysisHook(folder.local, keeps_best=keeps_best)
    result = ResultHook(folder, name, config_file, log_file, analysis)

    def begin() -> None:
        labels = enumerate(map(printable, runner.meta["CLASSES"]))
        write_text(config_file, runner.meta["config"])
        write_text(folder.local / LABELS_FILE, "".join(f"{n} {label}\n" for n, label in labels))
        analysis.begin(runner)
        result.is_written = True

    overwriting = None
    if is_main():
        if overwrites and folder.checkpoints():
            overwriting = OverwritingHook(folder, runner.timestamp, begin)
            runner.register_hook(overwriting, "HIGHEST")
        else:
            begin()
        runner.register_hook(analysis, CHECKPOINT_PRIORITY)
        runner.register_hook(result, CHECKPOINT_PRIORITY)
    if loads_best:
        runner.register_hook(LoadBestHook(), "HIGHEST")
    interim = InterimCheckpointHook(cfg.get("checkpoint_minutes"), folder.checkpoint_files.names)
    runner.register_hook(interim, "LOWEST")
    runner.register_hook(UploadHook(folder.workspace, result), "LOWEST")
    runner.logger.info("%s\n%s", runner.meta["env_info"], runner.meta["config"])
    where = _devices(runner) + _speed_settings(cfg, runner)
    say(f"Training {name} on {where} with seed {cfg.seed}. Log: {log_file}", "bold")

    started = time.monotonic()
    _run_workflow(runner, cfg, folder, result, overwriting)
    if overwriting is not None:
        overwriting.finish(runner)
    if is_main():
        exported = _export_if_asked(cfg, folder.local, result.best or result.newest)
        folder.workspace.upload(wait=True)  # The result may list only files that have arrived.
        result.finish(runner, folder.local / FINAL_FILE if loads_best else None, exported)
        if not has_cut_data():  # Such a run is in `debug/`, where the page is the rehearsal's.
            with _failure_as_warning(cfg):
                write_report([folder.local])
    best = f" Best: {result.best['weights']}, {result.best['score']:.4f}." if result.best else ""
    early = f", by {runner.stop_reason} after step {runner.iter:,}" if runner.stop_reason else ""
    return f"Finished in {timedelta(seconds=round(time.monotonic() - started))}{early}.{best}"


def _run_workflow(
    runner: Runner,
    cfg: Config,
    folder: RunFolder,
    result: ResultHook,
    overwriting: OverwritingHook | None,
) -> None:
    def record_failure(error: BaseException) -> None:
        if overwriting is not None:
            overwriting.keep_old_run()
        if is_main():
            result.fail(runner, error, describe_failure(error, cfg))
        folder.workspace.upload(wait=True)

    try:
        with on_stuck_exit(record_failure), ending_together(cfg), progress_bars() as bars:
            interval = Section.of(cfg).child(keys().log).get("interval", 50)
            runner.register_hook(ProgressHook(bars, interval), "BELOW_NORMAL")
            runner.run_workflow()
    except BaseException as error:
        record_failure(error)
        if is_stop(error) and result.newest:
            newest = folder.path / result.newest["weights"]
            say(f"With --auto-resume, the run will go on from {newest}.")
        raise


def describe_failure(error: BaseException, cfg: Config) -> str:
    if not is_stop(error):
        return str(diagnose(error, cfg))
    return (
        f"The run got {error.name}." if isinstance(error, Preempted) else "The run was interrupted."
    )


def _devices(runner: Runner) -> str:
    device = runner.wrapped_model.output_device
    return str(device) if runner.world_size == 1 else f"{runner.world_size} x {device.type}"


def _speed_settings(cfg: Config, runner: Runner) -> str:
    extras = extras_of(Section.of(cfg))
    half = half_type(extras, runner.wrapped_model.output_device)
    precision = {None: "", torch.bfloat16: " in bf16", torch.float16: " in fp16"}[half]
    switches = [name for name in SPEED_SWITCHES if getattr(extras, name)]
    return precision + f" ({', '.join(switches)})" * bool(switches)


class LoadBestHook(EngineHook):
    """Loads the best weights at the end. Register it first, so that other hooks see them."""

    def after_run(self, runner: Any) -> None:
        content = from_main(lambda: _best_without_optimizer(runner))
        if content is None:
            say("No evaluation gave a metric, so there is no best model to load.", "yellow")
            return
        load_weights(runner.detector, content["state_dict"])
        if is_main():
            write_checkpoint(content, Path(runner.work_dir, FINAL_FILE))


def _best_without_optimizer(runner: Any) -> dict[str, Any] | None:
    if (file := runner.best.get("best_ckpt")) is None:
        return None
    best = Checkpoint.read(file)
    return {"meta": best.meta, "state_dict": best.weights}


def _export_if_asked(cfg: Config, folder: Path, model: dict[str, Any] | None) -> Path | None:
    """`model` is the result file's entry for the checkpoint to export."""
    if form := extras_of(Section.of(cfg)).export:
        if model is None:
            say("The run has saved no checkpoint, so there is none to export.", "yellow")
            return None
        with _failure_as_warning(cfg):
            saved = Checkpoint.read(folder / model["weights"])
            return export(cfg, saved, form, folder / EXPORT_FOLDER, model.get("threshold"))
    return None


@contextmanager
def _failure_as_warning(cfg: Config) -> Iterator[None]:
    """A failed export or report must not fail a finished run. Each can be repeated on its own."""
    try:
        yield
    except Exception as error:
        log_traceback()
        show_finding(replace(diagnose(error, cfg), severity="warning"))
