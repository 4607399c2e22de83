"""Evaluate during training, and keep the best checkpoint."""

import math
import os
import re
import shutil
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from mmcv.runner import EvalHook, LoggerHook
from mmdet import core
from torch import distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.utils.data import DataLoader

from odet.backends.mmdet2.hooks import EngineHook, EvaluationResult, numeric_metrics, require_metric
from odet.backends.mmdet2.inference import predict
from odet.backends.mmdet2.loader import Loader
from odet.backends.mmdet2.log import prints_logged
from odet.backends.mmdet2.model import OnDevice
from odet.backends.mmdet2.patches.evaluation import ClassMetrics, keeping_class_metrics
from odet.backends.mmdet2.tiled_inference import ValidationTiling, images_of_rank
from odet.config.components import parameter_names
from odet.diagnostics.findings import OdetError
from odet.distributed.ranks import announce_stop, raise_if_job_ended
from odet.distributed.signals import Stopped, stop_signal
from odet.seeding import derive_seed, seed_everything

VAL_LOSS = "val_loss"

# Until 2.13, MMDetection's hook does not derive from MMCV's, which takes the same settings.
_StockHook: Any = core.EvalHook if issubclass(core.EvalHook, EvalHook) else EvalHook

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


class EvaluationHook(_StockHook, EngineHook):
    """MMDetection's hook, for any device and number of ranks. Its best value survives a resume."""

    released_name = "Evaluation"

    loss_loader: Loader | None = None
    """Validation images in the training pipeline, if their loss is wanted."""
    tiling: ValidationTiling | None = None
    evaluated_step: int | None = None
    """How many steps were done at the last evaluation."""

    def __init__(
        self,
        dataloader: DataLoader[Any],
        *,
        broadcast_bn_buffer: bool = True,
        tmpdir: str | None = None,
        gpu_collect: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(dataloader, **settings)
        self._broadcast_bn_buffer = broadcast_bn_buffer
        self._exchange_folder = None if gpu_collect else tmpdir
        self._by_class: ClassMetrics = {}
        # A checkpoint that is saved during an evaluation leaves these to the resumed run.
        self._evaluation_is_owed = self._save_is_owed = False

    def _init_rule(self, rule: str | None, key_indicator: str) -> None:
        """MMCV looks for "ap" and the like anywhere in a name, and so maximises `shape_loss`."""
        has_own_keys = (self.greater_keys, self.less_keys) != (
            self._default_greater_keys,
            self._default_less_keys,
        )
        if rule is None and key_indicator != "auto" and not has_own_keys:
            if (is_greater := is_higher_better(key_indicator)) is None:
                raise OdetError(
                    f"The name {key_indicator!r} does not say whether more or less is better.",
                    code="bad-config",
                    where="evaluation.save_best",
                    remedy="Add rule='greater' or rule='less' to `evaluation`.",
                )
            rule = "greater" if is_greater else "less"
        super()._init_rule(rule, key_indicator)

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
            self._messages.pop("best_score", None)
            self._messages.pop("best_ckpt", None)

    def before_run(self, runner: Any) -> None:
        super().before_run(runner)
        self._messages = runner.meta.setdefault("hook_msgs", {})
        # With `start` set, MMCV would evaluate a resumed run again, under the next epoch's number.
        self.initial_flag = runner.resumed_from is None

    def after_run(self, runner: Any) -> None:
        for loader in filter(None, (self.dataloader, self.loss_loader)):
            loader.close()

    def after_resume(self, runner: Any) -> None:
        if runner.rank == 0 and "best_ckpt" in self._messages:
            self._copy_best_checkpoint(runner, Path(runner.resumed_from).parent)
        evaluates, saves = self._evaluation_is_owed, self._save_is_owed
        self._evaluation_is_owed = self._save_is_owed = False
        with runner.as_when_saved() as stage:
            if evaluates:
                self.evaluate_now(runner)
            if (evaluates or saves) and runner.checkpoint_hook is not None:
                getattr(runner.checkpoint_hook, stage)(runner)

    def _copy_best_checkpoint(self, runner: Any, old_folder: Path) -> None:
        """Copy the best checkpoint here, so that a better one never deletes another run's file."""
        recorded = Path(self._messages["best_ckpt"])
        here = Path(self.out_dir, recorded.name)
        found = next((path for path in (old_folder / here.name, recorded) if path.is_file()), None)
        if found and not os.path.lexists(here):
            shutil.copyfile(found, here)
        if os.path.lexists(here):  # A kill may have come between the new best and the deletion.
            for file in _other_bests(here):
                runner.delete_checkpoint(file)
        self._messages["best_ckpt"] = str(here)

    def evaluate_now(self, runner: Any) -> None:
        """Evaluate outside the schedule. No hook stage follows, so this calls the loggers too."""
        runner.log_buffer.clear_output()
        self._do_evaluate(runner)
        if runner.log_buffer.ready:
            # As in any evaluation. Loggers recognise its record because it has no `time`.
            runner.mode = "train"
            for hook in runner.hooks:
                if isinstance(hook, LoggerHook):
                    hook.log(runner)
        runner.log_buffer.clear_output()

    def _do_evaluate(self, runner: Any) -> None:
        if self._broadcast_bn_buffer and distributed.is_initialized():
            for norm in (part for part in runner.model.modules() if isinstance(part, _BatchNorm)):
                for statistic in norm.buffers():
                    distributed.broadcast(statistic, 0)
        with runner.saving_together():
            try:
                metrics = self._evaluate_and_log(runner)
            except (Exception, Stopped) as error:
                self._save_unevaluated(runner, always=isinstance(error, Stopped))
                raise
            self.evaluated_step = runner.progress.iter
            if self.save_best and metrics.main is not None:
                self._keep_if_best(runner, metrics.main)

    def measure(self, runner: Any) -> dict[str, Any]:
        """Predict, and return the dataset's metrics. Only rank 0 gets any."""

        def after_batch(*_: Any) -> None:
            runner.notify("after_evaluation_batch")
            # An evaluation may take longer than a pre-empted job is given.
            stop_signal.raise_if_received()
            raise_if_job_ended()

        batches = images_of_rank(self.dataloader.dataset) if self.tiling else self.dataloader
        runner.notify("before_evaluation", len(batches) + len(self.loss_loader or ()))
        self.latest_results = (self.tiling.predict if self.tiling else predict)(
            runner.model, self.dataloader, after_batch, self._exchange_folder
        )
        loss = {}
        if self.loss_loader is not None:
            loss[VAL_LOSS] = validation_loss(runner.model, self.loss_loader, after_batch)
        if runner.rank != 0:
            return {}
        dataset, results = self.dataloader.dataset, self.latest_results
        runner.notify("before_metrics", dataset, results)
        with prints_logged(), stop_signal.raising(), keeping_class_metrics() as self._by_class:
            return {**dataset.evaluate(results, logger=runner.logger, **self.eval_kwargs), **loss}

    def _evaluate_and_log(self, runner: Any) -> EvaluationResult:
        metrics = runner.compute_metrics(self)
        if runner.rank != 0:
            return EvaluationResult()
        runner.log_buffer.output.update(metrics, eval_iter_num=len(self.dataloader))
        runner.log_buffer.ready = True
        values = numeric_metrics(metrics)
        metric = self._ranking_metric(values)
        by_class = {name: each for name, each in self._by_class.items() if name in values}
        outcome = EvaluationResult({metric: 0.0} | values if metric else values, metric, by_class)
        runner.notify("after_evaluation", outcome)
        return outcome

    def _ranking_metric(self, metrics: dict[str, float]) -> str | None:
        first = next((name for name in metrics if name != VAL_LOSS), None)
        if not self.save_best or (first is None and self.key_indicator != VAL_LOSS):
            return first
        if self.key_indicator == "auto" and first is not None:
            self._init_rule(self.rule, first)
        require_metric(self.key_indicator, metrics, "evaluation.save_best")
        return self.key_indicator

    def _keep_if_best(self, runner: Any, value: float) -> None:
        best = self._messages.get("best_score", self.init_value_map[self.rule])
        if math.isnan(value) or not self.compare_func(value, best):
            return
        by_epoch = self.by_epoch and runner.progress.step_in_epoch in (None, 0)
        moment = f"epoch_{runner.epoch + 1}" if by_epoch else f"iter_{runner.iter + 1}"
        path = Path(self.out_dir, f"best_{self.key_indicator.replace('/', '_')}_{moment}.pth")
        previous = self._messages.get("best_ckpt")
        self._messages.update(best_score=value, best_ckpt=str(path))
        self.best_ckpt_path = str(path)
        self._save_is_owed = True
        runner.save_checkpoint(self.out_dir, filename_tmpl=path.name, create_symlink=False)
        self._save_is_owed = False
        runner.logger.info("Best %s so far: %.4f, in %s.", self.key_indicator, value, path.name)
        if previous not in (None, str(path)):  # Only after the new file is safely written.
            runner.delete_checkpoint(Path(previous))

    def _save_unevaluated(self, runner: Any, *, always: bool) -> None:
        """The checkpoint hook runs after evaluation, so a failure here would lose the training."""
        if runner.rank != 0 or runner.progress.iter == 0:
            return
        announce_stop()
        self._evaluation_is_owed = True
        if always or runner.checkpoint_hook is not None:
            runner.save_now()


def _other_bests(best: Path) -> list[Path]:
    same_metric = re.compile(re.escape(best.name.rsplit("_", 2)[0]) + r"_(epoch|iter)_\d+\.pth")
    return [f for f in best.parent.iterdir() if f != best and same_metric.fullmatch(f.name)]


def evaluation_options(evaluation: dict[str, Any]) -> dict[str, Any]:
    """The part of a config's `evaluation` that is meant for the dataset, not for the hook."""
    for_hook = parameter_names(EvaluationHook)
    return {name: value for name, value in evaluation.items() if name not in for_hook}


@torch.no_grad()
def validation_loss(model: OnDevice, loader: Loader, after_batch: Callable[[], None]) -> float:
    """The mean loss. Every call draws the same random numbers, so that only the weights differ."""
    copy: Any = _copy_for_loss(model.module)
    seed_everything(derive_seed(VAL_LOSS))
    total, images = 0.0, 0
    for batch in loader:
        outputs = copy.val_step(model.unpack(batch), None)  # It averages over the ranks.
        logged = outputs["log_vars"]
        total += float(logged.get("loss_val", logged.get("loss"))) * outputs["num_samples"]
        images += outputs["num_samples"]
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
