"""Show a run's progress: a bar on a terminal, plain lines elsewhere."""

import time
from datetime import timedelta
from statistics import fmean
from typing import Any

from rich.progress import Progress

from odet.engine.hooks import EngineHook
from odet.engine.scores import Scores
from odet.engine.validation_loss import VAL_LOSS
from odet.reporting.terminal import say, scores_text


class ProgressHook(EngineHook):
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
        at_end = self.end_of_epoch(runner) if runner.by_epoch else self.is_last_iter(runner)
        in_round = runner.inner_iter + 1 if runner.by_epoch else done
        if at_end or in_round % self._line_interval == 0:
            if self._bars.disable or at_end:
                say(f"{status}  step {done}/{runner.max_iters}  left {self._time_left(runner)}")
            self._losses.clear()

    def before_evaluation(self, runner: Any, batches: int) -> None:
        self._bars.reset(self._evaluating, total=batches, visible=True)

    def after_evaluation_batch(self, runner: Any) -> None:
        self._bars.update(self._evaluating, advance=1, refresh=True)

    def after_evaluation(self, runner: Any, scores: Scores) -> None:
        self._bars.update(self._evaluating, visible=False, refresh=True)
        is_blind = [*scores.values] == [VAL_LOSS]
        text = scores_text(scores.values) + "  no detections" * is_blind
        say(f"{self._epoch(runner)}val  {text}", "bold")

    def _status(self, runner: Any) -> str:
        rate = next(iter(runner.optimizers.values())).param_groups[0]["lr"]
        loss = f"loss {fmean(self._losses):.4f}  " if self._losses else ""
        return f"{self._epoch(runner)}{loss}lr {rate:.2e}"

    def _epoch(self, runner: Any) -> str:
        return f"epoch {runner.epoch + 1}/{runner.max_epochs}  " if runner.by_epoch else ""

    def _time_left(self, runner: Any) -> timedelta:
        start_time, start_step = self._started
        done = runner.iter + 1
        pace = (time.monotonic() - start_time) / (done - start_step)
        return timedelta(seconds=round(pace * (runner.max_iters - done)))
