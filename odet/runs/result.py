"""`train_result.json`, by which another program follows a run."""

import json
import math
import os
from pathlib import Path
from typing import Any

from odet.engine.hooks import EngineHook
from odet.runs.files import write_json
from odet.storage import require_known_version

RESULT_FILE = "train_result.json"
LABELS_FILE = "label_dict.txt"
FORMAT_VERSION = 1
_MODELS_LISTED = 5


def read_result(folder: Path) -> dict[str, Any]:
    """The folder's result, or nothing if it has no readable one."""
    try:
        result = json.loads((folder / RESULT_FILE).read_bytes())
    except (OSError, ValueError):
        return {}
    require_known_version(result, FORMAT_VERSION, folder / RESULT_FILE)
    return result


class ResultHook(EngineHook):
    """Keeps the file current. Register it on rank 0, after the hooks that save and delete."""

    def __init__(self, folder: Path, name: str, config_file: Path, log_file: Path) -> None:
        self._folder = folder
        self._head = {
            "version": FORMAT_VERSION,
            "model_name": name,
            "config": config_file.name,
            "label_dict": LABELS_FILE,
            "train_log": log_file.name,
        }
        self._metric: str | None = None
        self._scores: dict[int, float] = {}
        self._recent: list[dict[str, Any]] = []
        self._bests: list[dict[str, Any]] = []
        """Newest first. The one before stays until its successor's file exists."""
        self._is_stale = False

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
            recent = [model for name, model in models.items() if name != "best"]
            self.load_state_dict(
                {"metric": earlier.get("metric"), "recent": recent, "best": models.get("best")}
            )
        self._update(runner)

    def after_resume(self, runner: Any) -> None:
        messages = runner.meta.get("hook_msgs", {})
        if "best_ckpt" in messages:
            path = self._relative(Path(messages["best_ckpt"]))
            if path not in (model["weights"] for model in self._bests):  # From another folder.
                self._bests.insert(0, _model(messages["best_score"], None, None, path, path))
        self._update(runner)

    def after_evaluation(self, runner: Any, scores: dict[str, float]) -> None:
        if scores:
            self._metric, score = next(iter(scores.items()))
            if math.isfinite(score):
                self._scores[runner.progress.iter] = score
                for model in self._recent:  # A resumed run may score a checkpoint late.
                    if model["iter"] == runner.progress.iter:
                        model["score"] = score
        self._is_stale = True

    def before_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        progress, file = runner.progress, self._relative(path)
        # A run resumed from a best checkpoint writes that epoch's own without scoring again.
        known = {model["iter"]: model["score"] for model in self._bests} | self._scores
        model = _model(
            known.get(progress.iter),
            runner.epoch + 1 if runner.by_epoch else None,
            progress.iter,
            file,
            file if with_optimizer else None,
        )
        if is_best:
            self._bests.insert(0, model)
        else:
            self._recent = [model, *(old for old in self._recent if old["weights"] != file)]
        self._is_stale = True

    def after_train_iter(self, runner: Any) -> None:
        self.refresh(runner)

    def refresh(self, runner: Any) -> None:
        if self._is_stale:
            self._update(runner)

    def after_train_epoch(self, runner: Any) -> None:
        self._update(runner)

    def finish(self, runner: Any) -> None:
        self._update(runner, "finished")

    def fail(self, runner: Any, error: BaseException, message: str) -> None:
        state = "failed" if isinstance(error, Exception) else "interrupted"
        self._update(runner, state, err_type=type(error).__name__, err_msg=message)

    def _update(self, runner: Any, state: str = "running", **failure: str) -> None:
        self._is_stale = False
        self._recent = [model for model in self._recent if self._exists(model)]
        self._bests = [model for model in self._bests if self._exists(model)][:1]
        models = {f"last_{n}": model for n, model in enumerate(self._recent[:_MODELS_LISTED], 1)}
        if self.best is not None:
            models["best"] = self.best
        progress = {
            "epoch": runner.progress.epoch if runner.by_epoch else None,
            "max_epochs": runner.max_epochs,
            "iter": runner.progress.iter,
            "max_iters": runner.max_iters,
        }
        content = {**self._head, "state": state, "done_flag": state == "finished", **failure}
        content.update(progress=progress, metric=self._metric, models=models)
        write_json(self._folder / RESULT_FILE, content)

    def _exists(self, model: dict[str, Any]) -> bool:
        return os.path.lexists(self._folder / model["weights"])  # It may link to the bucket.

    def _relative(self, path: Path) -> str:
        return Path(
            os.path.relpath(path.parent.resolve() / path.name, self._folder.resolve())
        ).as_posix()


def _model(
    score: float | None, epoch: int | None, step: int | None, weights: str, optimizer: str | None
) -> dict[str, Any]:
    return {
        "score": score,
        "epoch": epoch,
        "iter": step,
        "weights": weights,
        "optimizer": optimizer,
    }
