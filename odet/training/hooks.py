"""The hooks of a real run: its progress, its saves when it is told to stop, and its uploads."""

import re
import time
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.progress import Progress

from odet.distributed.ranks import on_any_rank
from odet.distributed.signals import stop_signal
from odet.engine.evaluation import VAL_LOSS
from odet.engine.hooks import EngineHook, EvaluationResult
from odet.reporting.terminal import metrics_text, say
from odet.storage.workspace import Workspace
from odet.training.result import ResultHook

_INTERIM_NAME = "resume_iter_{}.pth"


class ProgressHook(EngineHook):
    """Shows a progress bar on a terminal, and elsewhere a line every `line_interval` steps."""

    def __init__(self, bars: Progress, line_interval: int) -> None:
        self._bars = bars
        self._line_interval = line_interval
        self._losses: list[float] = []

    def before_run(self, runner: Any) -> None:
        self._started = time.monotonic(), runner.iter
        self._training = self._bars.add_task("train", total=runner.max_iters, completed=runner.iter)
        self._evaluating = self._bars.add_task("evaluate", visible=False)

    def after_train_iter(self, runner: Any) -> None:
        done = runner.iter + 1
        if "loss" in runner.outputs.get("log_vars", {}):
            self._losses.append(float(runner.outputs["log_vars"]["loss"]))
        status = self._status(runner)
        self._bars.update(self._training, completed=done, description=status, refresh=True)
        at_end = runner.ends_epoch or done == runner.max_iters
        position = runner.inner_iter + 1 if runner.by_epoch else done
        if at_end or position % self._line_interval == 0:
            if self._bars.disable or at_end:
                say(f"{status}  step {done}/{runner.max_iters}  left {self._time_left(runner)}")
            self._losses.clear()

    def before_evaluation(self, runner: Any, batches: int) -> None:
        self._bars.reset(self._evaluating, total=batches, visible=True)

    def after_evaluation_batch(self, runner: Any) -> None:
        self._bars.update(self._evaluating, advance=1, refresh=True)

    def after_evaluation(self, runner: Any, scores: EvaluationResult) -> None:
        self._bars.update(self._evaluating, visible=False, refresh=True)
        has_no_metric = [*scores.values] == [VAL_LOSS]
        text = metrics_text(scores.values) + "  no detections" * has_no_metric
        say(f"{self._epoch(runner)}val  {text}", "bold")

    def _status(self, runner: Any) -> str:
        learning_rate = next(iter(runner.optimizers.values())).param_groups[0]["lr"]
        loss = f"loss {fmean(self._losses):.4f}  " if self._losses else ""
        return f"{self._epoch(runner)}{loss}lr {learning_rate:.2e}"

    def _epoch(self, runner: Any) -> str:
        return f"epoch {runner.epoch + 1}/{runner.max_epochs}  " if runner.by_epoch else ""

    def _time_left(self, runner: Any) -> timedelta:
        start_time, start_step = self._started
        done = runner.iter + 1
        seconds_per_step = (time.monotonic() - start_time) / (done - start_step)
        return timedelta(seconds=round(seconds_per_step * (runner.max_iters - done)))


class InterimCheckpointHook(EngineHook):
    """Saves on a signal and every `minutes`, and deletes that file after the next checkpoint.

    Register it after all hooks that have state.
    """

    def __init__(self, minutes: float | None, checkpoint_names: re.Pattern[str]) -> None:
        self._checkpoint_names = checkpoint_names
        self._seconds = float("inf") if minutes is None else minutes * 60
        self._saved_step: int | None = None

    def before_run(self, runner: Any) -> None:
        self._saved_time = time.monotonic()

    def after_train_iter(self, runner: Any) -> None:
        step = runner.progress.iter
        if runner.is_accumulating(step):
            return
        # Ranks get the signal at different moments, and only rank 0 sees the saves.
        is_due = runner.rank == 0 and time.monotonic() - self._saved_time >= self._seconds
        flags = [stop_signal.received is not None, is_due, self._saved_step == step]
        stops, is_due, is_saved = on_any_rank(flags)
        if (stops or is_due) and not is_saved:
            with runner.saving_together():
                if runner.rank == 0:
                    runner.save_in(_folder(runner), _INTERIM_NAME.format(step))
        if stops:
            raise stop_signal.error()

    def after_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        folder = Path(_folder(runner))
        # A resume may not find a file that a hook saves under its own name, so keep ours then.
        if is_best or path.parent != folder or not self._checkpoint_names.fullmatch(path.name):
            return
        if with_optimizer:
            self._saved_step, self._saved_time = runner.progress.iter, time.monotonic()
        for interim in folder.glob(_INTERIM_NAME.format("[0-9]*")):
            if interim != path:
                runner.delete_checkpoint(interim)


def _folder(runner: Any) -> str:
    return getattr(runner.checkpoint_hook, "out_dir", None) or runner.work_dir


class UploadHook(EngineHook):
    """Uploads after each step and epoch. Register it last, after the hooks that save and delete."""

    def __init__(self, workspace: Workspace, result: ResultHook) -> None:
        self._workspace, self._result = workspace, result

    def before_run(self, runner: Any) -> None:
        # No checkpoint of this run may reach the bucket beside an earlier run's result.
        self._workspace.upload(wait=True)
        if runner.resumed_from is not None:
            self._workspace.note_checkpoints()  # Resuming may delete some, as a save does.

    def before_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        self._workspace.wait_for_queue()
        self._workspace.note_checkpoints()

    def after_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        self._workspace.note_checkpoints()

    def after_replay_saved(self, runner: Any) -> None:
        self._workspace.upload(wait=True)  # A platform may kill the job at its first rank's exit.

    def _upload(self, runner: Any) -> None:
        self._result.refresh(runner)
        self._workspace.upload()

    after_resume = after_train_iter = after_train_epoch = _upload
