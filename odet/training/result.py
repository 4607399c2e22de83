"""Keep `train_result.json` current as a run goes."""

import math
import os
from pathlib import Path
from typing import Any

from odet.engine.ema import holds_average
from odet.engine.hooks import EngineHook, EvaluationResult
from odet.project.layout import project_folders
from odet.project.stack import running_stack
from odet.storage.files import relative_path
from odet.storage.result_file import (
    FORMAT_VERSION,
    LABELS_FILE,
    failure_entries,
    read_result,
    state_entries,
    write_result,
)
from odet.training.analysis import AnalysisHook
from odet.training.best_copy import BestCopy
from odet.training.folder import RunFolder

_MODELS_LISTED = 5
_EVALUATION_KEYS = ("score", "scores", "class_ap", "threshold")


class ResultHook(EngineHook):
    """Keeps the file current. Register it on rank 0, after the hooks that save and delete."""

    def __init__(
        self,
        folder: RunFolder,
        name: str,
        config_file: Path,
        log_file: Path,
        analysis: AnalysisHook,
    ) -> None:
        self._folder, self._analysis, self._best_copy = folder.local, analysis, BestCopy(folder)
        self._fixed_entries = {
            "version": FORMAT_VERSION,
            "model_name": name,
            "config": config_file.name,
            "label_dict": LABELS_FILE,
            "train_log": log_file.name,
            "working_dir": str(Path.cwd()),
            "project_folders": list(map(str, project_folders())),
            "stack": running_stack(),
        }
        self._metric: str | None = None
        self._evaluation: dict[int, dict[str, Any]] = {}
        """The entries of the last evaluation, under the step at which it took place."""
        self._recent: list[dict[str, Any]] = []
        self._bests: list[dict[str, Any]] = []
        """Newest first. The previous best stays listed until the new one's file exists."""
        self._final: dict[str, Any] | None = None
        self._is_stale = False
        self.is_written = False
        """False while the file is still that of the run which this one will overwrite."""

    @property
    def best(self) -> dict[str, Any] | None:
        return next(iter(self._bests), None)

    @property
    def newest(self) -> dict[str, Any] | None:
        return next(iter(self._recent), None)

    # A kill may fall between a checkpoint and this file, so the checkpoint has the list too.
    def state_dict(self) -> dict[str, Any]:
        return {"metric": self._metric, "recent": self._recent, "best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._metric, self._recent = state["metric"], state["recent"]
        self._bests = [state["best"]] if state["best"] else []

    def before_run(self, runner: Any) -> None:
        if runner.resumed_from is not None:
            earlier = read_result(self._folder)
            models = earlier.get("models", {})
            recent = [model for name, model in models.items() if name.startswith("last_")]
            self.load_state_dict(
                {"metric": earlier.get("metric"), "recent": recent, "best": models.get("best")}
            )
        self._update(runner)

    def after_resume(self, runner: Any) -> None:
        messages = runner.best
        if "best_ckpt" in messages:
            path = self._relative(Path(messages["best_ckpt"]))
            if path not in (model["weights"] for model in self._bests):  # From another folder.
                self._bests.insert(0, _model(path, score=messages["best_score"], optimizer=path))
        self._update(runner)

    def after_evaluation(self, runner: Any, scores: EvaluationResult) -> None:
        self._metric, step = scores.metric or self._metric, runner.progress.iter
        self._evaluation = {step: _metric_entries(scores) | {"threshold": self._analysis.threshold}}
        for model in self._recent:  # A checkpoint may be evaluated after it was saved.
            if model["iter"] == step:
                model.update(self._evaluation[step])
        self._is_stale = True

    def before_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        step, file = runner.progress.iter, self._relative(path)
        # A run resumed from a best checkpoint saves that epoch again, without a new evaluation.
        known = {model["iter"]: model for model in self._bests} | self._evaluation
        model = _model(
            file,
            **{key: known.get(step, {}).get(key) for key in _EVALUATION_KEYS},
            epoch=runner.epoch + 1 if runner.by_epoch else None,
            iter=step,
            ema=file if holds_average(runner) else None,
            optimizer=file if with_optimizer else None,
        )
        if is_best:
            self._bests.insert(0, model)
        else:
            self._recent = [model, *(old for old in self._recent if old["weights"] != file)]

    def after_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        self._update(runner)
        self._is_stale = True  # A hook of the user's may still delete an older one.

    def before_delete(self, runner: Any, path: Path) -> None:
        file = self._relative(path)
        for models in (self._recent, self._bests):
            models[:] = [model for model in models if model["weights"] != file]
        self._update(runner)

    def after_train_iter(self, runner: Any) -> None:
        self.refresh(runner)

    def refresh(self, runner: Any) -> None:
        if self._is_stale:
            self._update(runner)

    def after_train_epoch(self, runner: Any) -> None:
        self._update(runner)

    def finish(self, runner: Any, final: Path | None, exported: Path | None) -> None:
        if exported is not None and (model := self.best or self.newest):
            model["export"] = self._relative(exported)
        if final is not None and self.best is not None:
            file = self._relative(final)
            ema = file if self.best.get("ema") else None
            self._final = self.best | {"weights": file, "ema": ema, "optimizer": None}
        self._update(runner, state_entries("finished", runner.stop_reason))

    def fail(self, runner: Any, error: BaseException, message: str) -> None:
        self._update(runner, failure_entries(error, message))

    def _update(self, runner: Any, state: dict[str, Any] | None = None) -> None:
        self._is_stale = False
        self._recent = [model for model in self._recent if self._exists(model)]
        self._bests = [model for model in self._bests if self._exists(model)][:1]
        models = {f"last_{n}": model for n, model in enumerate(self._recent[:_MODELS_LISTED], 1)}
        models |= {name: m for name, m in (("best", self.best), ("final", self._final)) if m}
        progress = {
            "epoch": runner.progress.epoch if runner.by_epoch else None,
            "max_epochs": runner.max_epochs if runner.by_epoch else None,
            "iter": runner.progress.iter,
            "max_iters": runner.max_iters,
        }
        content = self._fixed_entries | (state or state_entries("running"))
        content.update(progress=progress, metric=self._metric, models=models)
        if self.is_written:
            # The claim comes first, so that no kill leaves a copy that seems to be the user's.
            write_result(self._folder, content | {"best_copy": self._best_copy.claim()})
            if state is None:
                self._best_copy.follow(self.best)

    def _exists(self, model: dict[str, Any]) -> bool:
        return os.path.lexists(self._folder / model["weights"])  # It may link to the bucket.

    def _relative(self, path: Path) -> str:
        return relative_path(path.parent.resolve() / path.name, self._folder.resolve())


def _model(weights: str, **known: Any) -> dict[str, Any]:
    keys = ("score", "epoch", "iter", "weights", "ema", "optimizer", "export", *_EVALUATION_KEYS)
    return dict.fromkeys(keys) | {"weights": weights, **known}


def _metric_entries(scores: EvaluationResult) -> dict[str, Any]:
    values = {name: v if math.isfinite(v) else None for name, v in scores.values.items()}
    return {"score": values.get(scores.metric or ""), "scores": values, "class_ap": scores.by_class}
