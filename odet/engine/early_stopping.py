"""End a run before its schedule does: at `max_iters`, or when its metric stops improving."""

import math
from pathlib import Path
from typing import Any

from odet.config.extras import EarlyStopping
from odet.diagnostics.findings import require_metric
from odet.distributed.ranks import from_main
from odet.engine.evaluation import VAL_LOSS, Evaluation, is_higher_better
from odet.engine.hooks import EngineHook, EvaluationResult

STOPPING_PRIORITY = 95
"""After evaluation, checkpoint and loggers have had their usual turn."""


class EarlyStoppingHook(EngineHook):
    """Counts the evaluations since the last improvement, on rank 0."""

    released_name = "Patience"

    def __init__(self, settings: EarlyStopping, evaluation: Evaluation) -> None:
        self._settings, self._evaluation = settings, evaluation
        self._best: float | None = None
        self._waited = 0

    @property
    def should_stop(self) -> bool:
        return self._waited >= self._settings.patience

    def state_dict(self) -> dict[str, Any]:
        return {"watching": self._watching(), "best": self._best, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["watching"] == self._watching():
            self._best, self._waited = state["best"], state["waited"]

    def _watching(self) -> list[str | None]:
        return [self._settings.monitor or self._evaluation.save_best, self._settings.mode]

    def after_evaluation(self, runner: Any, metrics: EvaluationResult) -> None:
        name = self._settings.monitor or metrics.metric
        if name and metrics.values.keys() - {VAL_LOSS}:  # Otherwise nothing was detected.
            require_metric(name, metrics.values, "odet_config.early_stopping.monitor")
        gain = self._sign(name) * metrics.values.get(name, math.nan) if name else math.nan
        if gain > (-math.inf if self._best is None else self._best + self._settings.min_delta):
            self._best, self._waited = gain, 0
        elif self._best is not None:
            self._waited += 1

    def _sign(self, name: str) -> int:
        if self._settings.mode is not None:
            return 1 if self._settings.mode == "max" else -1
        if self._evaluation.save_best and name == self._evaluation.key_indicator:
            return 1 if self._evaluation.rule == "greater" else -1
        return -1 if is_higher_better(name) is False else 1


class StopHook(EngineHook):
    """Stops the run. The last step is evaluated and saved, whatever the intervals are."""

    def __init__(
        self,
        max_iters: int | None,
        early_stopping: EarlyStoppingHook | None,
        evaluation: Evaluation | None,
    ) -> None:
        self._max_iters, self._evaluation = max_iters, evaluation
        self._early_stopping = early_stopping
        self._saved_step: int | None = None

    def after_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        if not is_best:
            self._saved_step = runner.progress.iter

    def after_resume(self, runner: Any) -> None:
        runner.stop_reason = self._reason(runner, is_evaluated=True)

    def after_train_iter(self, runner: Any) -> None:
        if not runner.ends_epoch:
            self._stop_if_due(runner)

    def after_train_epoch(self, runner: Any) -> None:
        self._stop_if_due(runner)

    def _stop_if_due(self, runner: Any) -> None:
        step, evaluation = runner.progress.iter, self._evaluation
        is_evaluated = evaluation is not None and evaluation.evaluated_step == step
        runner.stop_reason = self._reason(runner, is_evaluated=is_evaluated)
        if runner.stop_reason is None:
            return
        if evaluation is not None and not is_evaluated:
            evaluation.evaluate_now(runner)
        if from_main(lambda: self._saved_step != step):
            with runner.saving_together():
                runner.save_now()

    def _reason(self, runner: Any, *, is_evaluated: bool) -> str | None:
        step, early_stopping = runner.progress.iter, self._early_stopping
        if step >= runner.max_iters:
            return None
        is_judged = is_evaluated and runner.heeds_metrics
        if is_judged and early_stopping and from_main(lambda: early_stopping.should_stop):
            return "early_stopping"
        return "max_iters" if step >= (self._max_iters or math.inf) else None
