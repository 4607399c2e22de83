"""Evaluate during training, so that neither a failure nor a kill loses an evaluation or a step."""

import os
import re
import shutil
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from odet.distributed.ranks import announce_stop, raise_if_job_ended
from odet.distributed.signals import Stopped, stop_signal
from odet.engine.hooks import ClassMetrics, EvaluationResult, numeric_metrics
from odet.engine.loader import Loader
from odet.engine.model import ModelWrapper
from odet.engine.tiled_inference import ValidationTiling
from odet.seeding import derive_seed, seed_everything

VAL_LOSS = "val_loss"
_LOWER_IS_BETTER = re.compile(r"loss|(?<![a-z])err(or)?s?(?![a-z])", re.IGNORECASE)
_HIGHER_IS_BETTER = re.compile(
    r"AP|AR@|[PSR]Q"  # Capitals are enough. In lower case, the letters must be a word.
    r"|(?i:(?<![a-z])(m?ap[smlrcf]?|[ma]?acc|top|ar(?=@)|auc|mdice|miou|pq|[sr]q$)(?![a-z])"
    r"|precision|recall|accura)"
)


def is_higher_better(metric: str) -> bool | None:
    """None if the metric's name does not tell."""
    if _LOWER_IS_BETTER.search(metric):
        return False
    return True if _HIGHER_IS_BETTER.search(metric) else None


class Evaluation:
    """A part of each backend's `EngineHook` for evaluation.

    The backend says when it is due, how it measures, and how it keeps the best checkpoint.
    """

    dataloader: Any
    save_best: Any
    key_indicator: Any
    """The metric that ranks checkpoints, if `save_best` is set."""
    rule: Any
    out_dir: Any
    """Where the best checkpoint goes."""

    loss_loader: Loader | None = None
    """Validation images in the training pipeline, if their loss is wanted."""
    tiling: ValidationTiling | None = None
    adds_weak_detections = False
    """A rehearsal sets it. With no detections, a metric is skipped, which would hide its faults."""
    evaluated_step: int | None = None
    """How many steps were done at the last evaluation."""

    # A checkpoint that is saved during an evaluation leaves these to the resumed run.
    _evaluation_is_owed = _save_is_owed = False
    _broadcast_bn_buffer = False
    _best: dict[str, Any]
    _by_class: ClassMetrics

    def measure(self, runner: Any) -> dict[str, Any]:
        """Predict, and return the metrics. Only rank 0 need get any."""
        raise NotImplementedError

    def repeat(self, runner: Any, metrics: dict[str, Any]) -> None:
        """Called in place of `measure` when a rehearsal repeats earlier metrics."""

    def metrics_of(self, dataset: Any, results: list[Any]) -> dict[str, float]:
        """The metrics of some results for a part of the validation split, outside the run."""
        raise NotImplementedError

    def watched(self) -> dict[str, Any]:
        """What decides the outcome of an evaluation, besides the model."""
        raise NotImplementedError

    def _evaluate_and_keep_best(self, runner: Any) -> None:
        raise NotImplementedError

    def _ranking_metric(self, metrics: dict[str, float]) -> str | None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {
            "save_best": self.save_best,
            "score_is_owed": self._evaluation_is_owed,  # The key is that of released checkpoints.
            "save_is_owed": self._save_is_owed,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._evaluation_is_owed = state["score_is_owed"]
        self._save_is_owed = state.get("save_is_owed", False)
        if state["save_best"] != self.save_best:  # Values of two metrics cannot be compared.
            self._best.pop("best_score", None)
            self._best.pop("best_ckpt", None)

    def after_run(self, runner: Any) -> None:
        for loader in filter(None, (self.dataloader, self.loss_loader)):
            loader.close()

    def after_resume(self, runner: Any) -> None:
        if runner.rank == 0 and "best_ckpt" in self._best:
            self._copy_best_checkpoint(runner, Path(runner.resumed_from).parent)
        evaluates, saves = self._evaluation_is_owed, self._save_is_owed
        self._evaluation_is_owed = self._save_is_owed = False
        with runner.as_when_saved() as stage:
            if evaluates:
                self.evaluate_now(runner)
            if (evaluates or saves) and runner.checkpoint_hook is not None:
                runner.invoke_hook(runner.checkpoint_hook, stage)

    def _copy_best_checkpoint(self, runner: Any, old_folder: Path) -> None:
        """Copy the best checkpoint here, so that a better one never deletes another run's file."""
        recorded = Path(self._best["best_ckpt"])
        here = Path(self.out_dir, recorded.name)
        found = next((path for path in (old_folder / here.name, recorded) if path.is_file()), None)
        if found and not os.path.lexists(here):
            shutil.copyfile(found, here)
        if os.path.lexists(here):  # A kill may have come between the new best and the deletion.
            for file in _other_bests(here):
                runner.delete_checkpoint(file)
        self._best["best_ckpt"] = str(here)

    def evaluate_now(self, runner: Any) -> None:
        """Evaluate outside the schedule."""
        self._do_evaluate(runner)

    def _do_evaluate(self, runner: Any) -> None:
        if self._broadcast_bn_buffer and distributed.is_initialized():
            for norm in (part for part in runner.model.modules() if isinstance(part, _BatchNorm)):
                for statistic in norm.buffers():
                    distributed.broadcast(statistic, 0)
        with runner.saving_together():
            self._evaluate_and_keep_best(runner)

    def _after_batch(self, runner: Any, *_: Any) -> None:
        runner.notify("after_evaluation_batch")
        # An evaluation may take longer than a pre-empted job is given.
        stop_signal.raise_if_received()
        raise_if_job_ended()

    def _validation_loss(self, runner: Any) -> dict[str, float]:
        if self.loss_loader is None:
            return {}
        after_batch = partial(self._after_batch, runner)
        return {VAL_LOSS: validation_loss(runner.wrapped_model, self.loss_loader, after_batch)}

    def _announce(self, runner: Any, metrics: dict[str, Any]) -> EvaluationResult:
        """On rank 0, before the best checkpoint is saved."""
        values = numeric_metrics(metrics)
        metric = self._ranking_metric(values)
        # MMEngine puts a prefix before a metric's name.
        by_class = {
            name: self._by_class[own]
            for name in values
            if (own := name.rpartition("/")[2]) in self._by_class
        }
        outcome = EvaluationResult({metric: 0.0} | values if metric else values, metric, by_class)
        runner.notify("after_evaluation", outcome)
        return outcome

    def _save_unevaluated(self, runner: Any, error: BaseException) -> None:
        """The checkpoint hook runs after evaluation, so a failure here would lose the training."""
        if runner.rank != 0 or runner.progress.iter == 0:
            return
        announce_stop()
        self._evaluation_is_owed = True
        if isinstance(error, Stopped) or runner.checkpoint_hook is not None:
            runner.save_now()


def _other_bests(best: Path) -> list[Path]:
    same_metric = re.compile(re.escape(best.name.rsplit("_", 2)[0]) + r"_(epoch|iter)_\d+\.pth")
    return [f for f in best.parent.iterdir() if f != best and same_metric.fullmatch(f.name)]


@torch.no_grad()
def validation_loss(model: ModelWrapper, loader: Loader, after_batch: Callable[[], None]) -> float:
    """The mean loss. Every call draws the same random numbers, so that only the weights differ."""
    copy = _copy_for_loss(model.module)
    seed_everything(derive_seed(VAL_LOSS))
    total, images = 0.0, 0
    for batch in loader:
        loss, count = model.mean_loss(copy, batch)
        total, images = total + loss * count, images + count
        after_batch()
    return total / images


def _copy_for_loss(model: nn.Module) -> nn.Module:
    """A copy that shares the weights, but not the counters and statistics that a loss updates."""
    held = (value for module in model.modules() for value in vars(module).values())
    others = (one for one in held if isinstance(one, torch.Tensor | distributed.ProcessGroup))
    copy = deepcopy(model, {id(shared): shared for shared in (*model.parameters(), *others)})
    for module in copy.modules():
        # Not `eval()`: some heads then give their outputs in other units than their loss takes.
        is_noisy = "Drop" in type(module).__name__ or isinstance(module, nn.MultiheadAttention)
        module.training = not (is_noisy or isinstance(module, _NormBase))
    return copy
