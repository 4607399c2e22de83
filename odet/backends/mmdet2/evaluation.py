"""Evaluate with MMDetection 2's hook and datasets, and keep the best checkpoint."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from mmcv.runner import EvalHook, LoggerHook
from mmdet import core
from mmdet.utils import get_root_logger
from torch.utils.data import DataLoader

from odet.config.components import parameter_names
from odet.data.built_datasets import built_sources
from odet.data.detections import WEAK_BOX, square_mask
from odet.diagnostics.findings import OdetError, require_metric
from odet.distributed.signals import Stopped, stop_signal
from odet.engine.evaluation import VAL_LOSS, Evaluation, is_higher_better
from odet.engine.hooks import (
    EngineHook,
    EvaluationResult,
    keeping_class_metrics,
    numeric_metrics,
)
from odet.engine.inference import predict
from odet.engine.log import prints_logged
from odet.engine.tiled_inference import places_of_rank

# Until 2.13, MMDetection's hook does not derive from MMCV's, which takes the same settings.
_StockHook: Any = core.EvalHook if issubclass(core.EvalHook, EvalHook) else EvalHook


class EvaluationHook(Evaluation, _StockHook, EngineHook):
    """MMDetection's hook, for any device and number of ranks. Its best value survives a resume."""

    released_name = "Evaluation"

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
        self._broadcast_bn_buffer, self._by_class = broadcast_bn_buffer, {}
        self._exchange_folder = None if gpu_collect else tmpdir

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

    def before_run(self, runner: Any) -> None:
        super().before_run(runner)
        self._best = runner.meta.setdefault("hook_msgs", {})
        # With `start` set, MMCV would evaluate a resumed run again, under the next epoch's number.
        self.initial_flag = runner.resumed_from is None

    def watched(self) -> dict[str, Any]:
        return self.eval_kwargs

    def evaluate_now(self, runner: Any) -> None:
        """No hook stage follows, so this calls the loggers too."""
        runner.log_buffer.clear_output()
        self._do_evaluate(runner)
        if runner.log_buffer.ready:
            # As in any evaluation. Loggers recognise its record because it has no `time`.
            runner.mode = "train"
            for hook in runner.hooks:
                if isinstance(hook, LoggerHook):
                    hook.log(runner)
        runner.log_buffer.clear_output()

    def _evaluate_and_keep_best(self, runner: Any) -> None:
        try:
            metrics = self._evaluate_and_log(runner)
        except (Exception, Stopped) as error:
            self._save_unevaluated(runner, error)
            raise
        self.evaluated_step = runner.progress.iter
        if self.save_best and metrics.main is not None:
            self._keep_if_best(runner, metrics.main)

    def measure(self, runner: Any) -> dict[str, Any]:
        batches = places_of_rank(self.dataloader.dataset) if self.tiling else self.dataloader
        runner.notify("before_evaluation", len(batches) + len(self.loss_loader or ()))
        self.latest_results = (self.tiling.predict if self.tiling else predict)(
            runner.model, self.dataloader, partial(self._after_batch, runner), self._exchange_folder
        )
        loss = self._validation_loss(runner)
        if runner.rank != 0:
            return {}
        dataset, results = self.dataloader.dataset, self.latest_results
        if self.adds_weak_detections:
            _add_weak_detections(dataset, results)
        runner.notify("before_metrics", dataset, results)
        with prints_logged(), stop_signal.raising(), keeping_class_metrics() as self._by_class:
            return {**dataset.evaluate(results, logger=runner.logger, **self.eval_kwargs), **loss}

    def metrics_of(self, dataset: Any, results: list[Any]) -> dict[str, float]:
        with prints_logged():
            metrics = dataset.evaluate(results, logger=get_root_logger(), **self.eval_kwargs)
        return numeric_metrics(metrics)

    def _evaluate_and_log(self, runner: Any) -> EvaluationResult:
        metrics = runner.compute_metrics(self)
        if runner.rank != 0:
            return EvaluationResult()
        runner.log_buffer.output.update(metrics, eval_iter_num=len(self.dataloader))
        runner.log_buffer.ready = True
        return self._announce(runner, metrics)

    def _ranking_metric(self, metrics: dict[str, float]) -> str | None:
        first = next((name for name in metrics if name != VAL_LOSS), None)
        if not self.save_best or (first is None and self.key_indicator != VAL_LOSS):
            return first
        if self.key_indicator == "auto" and first is not None:
            self._init_rule(self.rule, first)
        require_metric(self.key_indicator, metrics, "evaluation.save_best")
        return self.key_indicator

    def _keep_if_best(self, runner: Any, value: float) -> None:
        best = self._best.get("best_score", self.init_value_map[self.rule])
        if math.isnan(value) or not self.compare_func(value, best):
            return
        by_epoch = self.by_epoch and runner.progress.step_in_epoch in (None, 0)
        moment = f"epoch_{runner.epoch + 1}" if by_epoch else f"iter_{runner.iter + 1}"
        path = Path(self.out_dir, f"best_{self.key_indicator.replace('/', '_')}_{moment}.pth")
        previous = self._best.get("best_ckpt")
        self._best.update(best_score=value, best_ckpt=str(path))
        self.best_ckpt_path = str(path)
        self._save_is_owed = True
        runner.save_checkpoint(self.out_dir, filename_tmpl=path.name, create_symlink=False)
        self._save_is_owed = False
        runner.logger.info("Best %s so far: %.4f, in %s.", self.key_indicator, value, path.name)
        if previous not in (None, str(path)):  # Only after the new file is safely written.
            runner.delete_checkpoint(Path(previous))


def evaluation_options(evaluation: dict[str, Any]) -> dict[str, Any]:
    """The part of a config's `evaluation` that is meant for the dataset, not for the hook."""
    for_hook = parameter_names(EvaluationHook)
    return {name: value for name, value in evaluation.items() if name not in for_hook}


def _add_weak_detections(dataset: Any, results: list[Any]) -> None:
    """Give the first result of each source a detection of every class that it lacks."""
    first = 0
    for source in built_sources(dataset):
        if first < len(results) and getattr(source, "data_infos", None):
            _fill_empty_classes(results[first], source.data_infos[0])
        first += len(source)


def _fill_empty_classes(result: Any, image: dict[str, Any]) -> None:
    boxes, masks = result if isinstance(result, tuple) else (result, None)
    masks, mask_scores = masks if isinstance(masks, tuple) else (masks, None)
    if not isinstance(boxes, list):
        return  # Proposals and panoptic maps are never empty.
    for label, found in enumerate(boxes):
        if len(found) > 0:
            continue
        boxes[label] = WEAK_BOX.copy()
        if masks is not None:
            masks[label] = [square_mask(WEAK_BOX[0, :4], image["height"], image["width"])]
        if mask_scores is not None:
            mask_scores[label] = WEAK_BOX[:, 4]
