"""What a run does once its last step is done."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmcv import Config

from odet.checks.crashes import diagnose
from odet.cluster.ranks import from_main, is_main
from odet.config.extras import extras_of
from odet.config.sections import Section
from odet.engine.checkpoints import Checkpoint, load_weights, write_checkpoint
from odet.engine.hooks import EngineHook
from odet.reporting.log import log_traceback
from odet.reporting.terminal import say, show_finding
from odet.runs.exporting import export
from odet.runs.reports import write_report
from odet.runs.using import EXPORT_FOLDER

FINAL_FILE = "final.pth"


class BestAtEnd(EngineHook):
    """Register it first, so that other hooks' `after_run` sees the best weights."""

    def after_run(self, runner: Any) -> None:
        content = from_main(lambda: _best_without_optimizer(runner))
        if content is None:
            say("No evaluation gave a score, so there is no best model to load.", "yellow")
            return
        load_weights(runner.model.module, content["state_dict"])
        if is_main():
            write_checkpoint(content, Path(runner.work_dir, FINAL_FILE))


def _best_without_optimizer(runner: Any) -> dict[str, Any] | None:
    if (file := runner.meta.get("hook_msgs", {}).get("best_ckpt")) is None:
        return None
    best = Checkpoint.read(file)
    return {"meta": best.meta, "state_dict": best.weights}


def export_if_asked(cfg: Config, folder: Path, model: dict[str, Any] | None) -> Path | None:
    """`model` is the result's entry for the best checkpoint."""
    if form := extras_of(Section.of(cfg)).export:
        if model is None:
            say("The run has saved no checkpoint, so there is none to export.", "yellow")
            return None
        with _costing_no_run(cfg):
            saved = Checkpoint.read(folder / model["weights"])
            return export(cfg, saved, form, folder / EXPORT_FOLDER, model.get("threshold"))
    return None


def write_own_report(cfg: Config, folder: Path) -> None:
    with _costing_no_run(cfg):
        write_report([folder])


@contextmanager
def _costing_no_run(cfg: Config) -> Iterator[None]:
    """The training is done, and its own command can make up for what fails here."""
    try:
        yield
    except Exception as error:
        log_traceback()
        show_finding(replace(diagnose(error, cfg), severity="warning"))
