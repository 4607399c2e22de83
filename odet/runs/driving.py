"""Take a built runner to its end, and keep its folder and the terminal up to date."""

import time
from datetime import timedelta

import torch
from mmcv import Config

from odet.checks.crashes import diagnose
from odet.cluster.ranks import if_stuck, is_main
from odet.cluster.signals import Preempted
from odet.config.extras import SPEED_SWITCHES, extras_of
from odet.config.sections import Section
from odet.debug.effects import has_cut_data
from odet.engine.preemption import InterimSaves
from odet.engine.runner import CHECKPOINT_PRIORITY, Runner
from odet.engine.speed.precision import half_type
from odet.reporting.bars import progress_bars
from odet.reporting.progress import ProgressHook
from odet.reporting.terminal import say
from odet.runs.analysis import Analyst
from odet.runs.ending import FINAL_FILE, BestAtEnd, export_if_asked, write_own_report
from odet.runs.files import write_text
from odet.runs.folder import RunFolder
from odet.runs.publishing import PublishHook
from odet.runs.result import ResultHook
from odet.runs.result_file import LABELS_FILE
from odet.runs.session import ending_together


def drive(runner: Runner, cfg: Config, name: str, folder: RunFolder) -> str:
    """Returns how the training went."""
    config_file, log_file = folder.config_file(name), folder.path / f"{runner.timestamp}.log"
    keeps_best = any(getattr(hook, "save_best", None) for hook in runner.hooks)
    analyst = Analyst(folder.local, keeps_best=keeps_best)
    result = ResultHook(folder.local, name, config_file, log_file, analyst)
    if is_main():
        labels = enumerate(runner.meta["CLASSES"])
        write_text(config_file, runner.meta["config"])
        write_text(folder.local / LABELS_FILE, "".join(f"{n} {label}\n" for n, label in labels))
        runner.register_hook(analyst, CHECKPOINT_PRIORITY)
        runner.register_hook(result, CHECKPOINT_PRIORITY)
    loads_best = extras_of(Section.of(cfg)).load_best_model_at_end and not cfg.get("no_validate")
    if loads_best:
        runner.register_hook(BestAtEnd(), "HIGHEST")
    interim = InterimSaves(cfg.get("checkpoint_minutes"), folder.checkpoint_files.names)
    runner.register_hook(interim, "LOWEST")
    runner.register_hook(PublishHook(folder.workspace, result), "LOWEST")
    runner.logger.info("%s\n%s", runner.meta["env_info"], runner.meta["config"])
    where = _devices(runner) + _speed_settings(cfg, runner)
    say(f"Training {name} on {where} with seed {cfg.seed}. Log: {log_file}", "bold")

    def record_failure(error: BaseException) -> None:
        if is_main():
            result.fail(runner, error, cause_of(error, cfg))
        folder.workspace.publish(wait=True)

    started = time.monotonic()
    try:
        with if_stuck(record_failure), ending_together(cfg), progress_bars() as bars:
            interval = (cfg.get("log_config") or {}).get("interval", 50)
            runner.register_hook(ProgressHook(bars, interval), "BELOW_NORMAL")
            runner.run_workflow()
    except BaseException as error:
        record_failure(error)
        if not isinstance(error, Exception) and result.newest:
            say(f"A resumed run will go on from {folder.path / result.newest['weights']}.")
        raise
    if is_main():
        exported = export_if_asked(cfg, folder.local, result.best or result.newest)
        folder.workspace.publish(wait=True)  # The result lists only what has arrived.
        result.finish(runner, folder.local / FINAL_FILE if loads_best else None, exported)
        if not has_cut_data():  # Its folder is a rehearsal's too, which has a page of that name.
            write_own_report(cfg, folder.local)
    best = f" Best: {result.best['weights']}, {result.best['score']:.4f}." if result.best else ""
    early = f", by {runner.stop_reason} after step {runner.iter:,}" if runner.stop_reason else ""
    return f"Finished in {timedelta(seconds=round(time.monotonic() - started))}{early}.{best}"


def cause_of(error: BaseException, cfg: Config) -> str:
    if isinstance(error, Exception):
        return str(diagnose(error, cfg))
    return "It got SIGTERM." if isinstance(error, Preempted) else "It was stopped."


def _devices(runner: Runner) -> str:
    device = runner.model.output_device
    return str(device) if runner.world_size == 1 else f"{runner.world_size} x {device.type}"


def _speed_settings(cfg: Config, runner: Runner) -> str:
    extras = extras_of(Section.of(cfg))
    half = half_type(extras, runner.model.output_device)
    precision = {None: "", torch.bfloat16: " in bf16", torch.float16: " in fp16"}[half]
    switches = [name for name in SPEED_SWITCHES if getattr(extras, name)]
    return precision + f" ({', '.join(switches)})" * bool(switches)
