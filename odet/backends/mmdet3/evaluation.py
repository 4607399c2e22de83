"""Evaluate with MMEngine's validation loop and metrics, before the checkpoint is saved."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from mmdet.evaluation import CocoMetric
from mmengine import ConfigDict, hooks
from mmengine.dist import utils as dist_utils
from mmengine.evaluator import Evaluator
from mmengine.runner import Runner as StockRunner
from mmengine.structures import BaseDataElement

from odet.backends.common.coco import cut_index
from odet.backends.mmdet3.patches.evaluation import collect
from odet.backends.mmdet3.samples import mask_tensor, predicted_instances, with_masks_encoded
from odet.config.components import role_classes
from odet.config.keys import keys
from odet.config.sections import plain
from odet.data.built_datasets import built_sources, places_of
from odet.data.detections import WEAK_BOX
from odet.diagnostics.findings import require_metric
from odet.distributed.signals import Stopped, stop_signal
from odet.engine.evaluation import VAL_LOSS, Evaluation
from odet.engine.hooks import EngineHook, keeping_class_metrics, numeric_metrics
from odet.engine.inference import evaluation_mode
from odet.engine.log import prints_logged

PRIORITY = 79
"""After the schedulers and the averages have stepped, and before any checkpoint is saved."""


class EvaluationHook(Evaluation, EngineHook):
    """Takes the place of the training loop's own call, and keeps to that loop's schedule."""

    is_scheduled = True
    """False if a loop of the user's decides when to evaluate."""

    def __init__(self, runner: Any) -> None:
        self._loop, self._saver = runner.val_loop, runner.checkpoint_hook
        self._settings = plain(runner.cfg.val_evaluator)
        self.dataloader, self._by_class = self._loop.dataloader, {}
        self.save_best = getattr(self._saver, "save_best", None)
        self.latest_metrics: dict[str, Any] = {}
        restrict_to_images(self._loop.evaluator, self.dataloader.dataset)

    @property
    def key_indicator(self) -> str | None:
        return self._saver.key_indicators[0] if self.save_best else None

    @property
    def rule(self) -> str | None:
        return self._saver.rules[0] if self.save_best else None

    @property
    def out_dir(self) -> str:
        return self._saver.out_dir

    def watched(self) -> dict[str, Any]:
        return vars(self._loop.evaluator)

    def before_run(self, runner: Any) -> None:
        self._best = runner.best

    def after_train_iter(self, runner: Any) -> None:
        if not runner.by_epoch:
            self._evaluate_if_due(runner)

    def after_train_epoch(self, runner: Any) -> None:
        self._evaluate_if_due(runner)

    def _evaluate_if_due(self, runner: Any) -> None:
        loop = runner.train_loop
        if not self.is_scheduled:
            return
        with runner.counting_ahead(True):
            loop._decide_current_val_interval()
            done, length = (
                (loop.epoch, loop.max_epochs) if runner.by_epoch else (loop.iter, loop.max_iters)
            )
        if done >= loop.val_begin and (done % loop.val_interval == 0 or done == length):
            self._do_evaluate(runner)

    def _evaluate_and_keep_best(self, runner: Any) -> None:
        was_stopping = runner.train_loop.stop_training
        try:
            metrics = self.latest_metrics = runner.compute_metrics(self)
            if runner.rank == 0:
                self._announce(runner, metrics)
        except (Exception, Stopped) as error:
            self._save_unevaluated(runner, error)
            raise
        self.evaluated_step = runner.progress.iter
        if not runner.heeds_metrics:
            runner.train_loop.stop_training = was_stopping
        elif runner.train_loop.stop_training:
            runner.stop_reason = "early_stopping"
        if self._saver is not None and numeric_metrics(metrics).keys() - {VAL_LOSS}:
            self._save_is_owed = True
            with runner.counting_ahead(True):
                self._saver.after_val_epoch(runner, metrics=metrics)
            self._save_is_owed = False

    def _ranking_metric(self, metrics: dict[str, float]) -> str | None:
        first = next((name for name in metrics if name != VAL_LOSS), None)
        if self.key_indicator in (None, "auto") or first is None:
            return first
        for name in self._saver.key_indicators:
            require_metric(name, metrics, f"{keys().best}.save_best")
        return self.key_indicator

    def measure(self, runner: Any) -> dict[str, Any]:
        runner.notify("before_evaluation", len(self.dataloader) + len(self.loss_loader or ()))
        # MMEngine would log a loss as the mean over the earlier evaluations too.
        runner.message_hub.log_scalars.pop(f"val/{VAL_LOSS}", None)
        evaluator, results = self._loop.evaluator, list[Any]()
        observed = {
            "process": partial(self._process, runner, evaluator.process, results),
            "evaluate": partial(self._evaluate, runner, evaluator.evaluate, results),
        }
        with (
            patch.dict(vars(evaluator), observed),
            evaluation_mode(runner.detector),
            runner.validating(self._saver),
        ):
            return self._loop.run() or {}

    def repeat(self, runner: Any, metrics: dict[str, Any]) -> None:
        averages = (hook for hook in runner.hooks if isinstance(hook, hooks.EMAHook))
        with runner.validating(self._saver, *averages):
            runner.call_hook("before_val")
            runner.call_hook("before_val_epoch")
            runner.call_hook("after_val_epoch", metrics=metrics)
            runner.call_hook("after_val")

    def _process(
        self, runner: Any, stock: Any, results: list[Any], data_samples: Any, data_batch: Any = None
    ) -> None:
        samples = list(data_samples)
        if self.tiling is not None:
            detect = self.tiling.detector(runner.wrapped_model, self.dataloader)
            for one in samples:
                one.pred_instances = predicted_instances(detect(Path(one.img_path)), one.ori_shape)
        if self.adds_weak_detections and not results:
            _add_weak_detections(samples[0], _class_count(runner.detector, self.dataloader.dataset))
        stock(data_samples=samples, data_batch=data_batch)
        # The first shows what form the model's results have.
        results += [with_masks_encoded(samples[0])] if not results else [_boxes_only(samples[0])]
        results += map(_boxes_only, samples[1:])
        self._after_batch(runner)

    def _evaluate(self, runner: Any, stock: Any, results: list[Any], size: int) -> dict[str, Any]:
        loss, dataset = self._validation_loss(runner), self.dataloader.dataset
        of_all_ranks = collect(results[:size], size)
        if runner.rank == 0:
            runner.notify("before_metrics", dataset, of_all_ranks)
        results.clear()
        with prints_logged(), stop_signal.raising(), keeping_class_metrics() as self._by_class:
            return {**stock(size), **loss}

    def metrics_of(self, dataset: Any, results: list[Any]) -> dict[str, float]:
        with prints_logged():
            return numeric_metrics(evaluate_results(self._settings, dataset, results))


def _boxes_only(result: Any) -> Any:
    """All that the analysis of an evaluation reads. Masks would take gigabytes."""
    instances = result.get("pred_instances") if isinstance(result, BaseDataElement) else None
    if instances is None:
        return None
    names = (name for name in ("bboxes", "scores", "labels") if name in instances)
    return {"pred_instances": {name: instances[name].cpu() for name in names}}


def _class_count(detector: Any, dataset: Any) -> int:
    """How many labels the model's instances can have."""
    about = getattr(dataset, "metainfo", {})
    heads = (
        getattr(head, "num_classes", 0)
        for name, head in detector.named_modules()
        if isinstance(head, role_classes("class head")) and "rpn_head" not in name
    )
    return min(
        filter(None, (len(about.get("thing_classes") or about.get("classes") or ()), *heads)),
        default=0,
    )


def _add_weak_detections(result: Any, classes: int) -> None:
    """Give a result a detection of every class that it lacks."""
    instances = result.get("pred_instances") if isinstance(result, BaseDataElement) else None
    if instances is None or not {"labels", "scores"} <= set(instances.keys()):
        return
    instances.labels = torch.as_tensor(instances.labels).long()  # SOLO's empty ones are floats.
    absent = sorted(set(range(classes)) - set(instances.labels.tolist()))
    if not (absent and all(map(torch.is_tensor, instances.values()))):
        return
    weak = {name: one.new_zeros(len(absent), *one.shape[1:]) for name, one in instances.items()}
    weak["labels"] += weak["labels"].new_tensor(absent)
    weak["scores"] += float(WEAK_BOX[0, 4])
    side = int(WEAK_BOX[0, 2])
    if "bboxes" in weak:
        weak["bboxes"][:, 2:4] = side
    if "masks" in weak:
        weak["masks"][:, :side, :side] = 1
    joined = {name: torch.cat([instances[name], one]) for name, one in weak.items()}
    result.pred_instances = type(instances)(metainfo=instances.metainfo, **joined)


def restrict_to_images(evaluator: Any, dataset: Any) -> None:
    """A metric with a file of its own would count the images that a subset lacks as missed."""
    if not any(getattr(source, "is_subset", False) for source in built_sources(dataset)):
        return
    ids = [source.get_data_info(index).get("img_id") for source, index in places_of(dataset)]
    for metric in evaluator.metrics:
        index = getattr(metric, "_coco_api", None) or getattr(metric, "_lvis_api", None)
        if index is not None:
            cut_index(index, set(ids))


def evaluate_results(settings: Any, dataset: Any, results: Sequence[Any]) -> dict[str, Any]:
    """In this process alone. `settings` are those of an evaluator, as a config gives them."""
    with _as_only_rank(), prints_logged():
        evaluator: Evaluator = StockRunner.build_evaluator(None, ConfigDict(of=plain(settings)).of)
        evaluator.dataset_meta = getattr(dataset, "metainfo", None)
        restrict_to_images(evaluator, dataset)
        takes_encoded = all(isinstance(metric, CocoMetric) for metric in evaluator.metrics)
        for result in results:
            evaluator.process([result if takes_encoded else _with_mask_tensor(result)])
        return evaluator.evaluate(len(results))


def _with_mask_tensor(result: Any) -> Any:
    instances = result.get("pred_instances", {}) if isinstance(result, Mapping) else {}
    if not isinstance(masks := instances.get("masks"), list):
        return result
    decoded = mask_tensor(masks, result["ori_shape"])
    return {**result, "pred_instances": {**instances, "masks": decoded}}


@contextmanager
def _as_only_rank() -> Iterator[None]:
    with patch.object(dist_utils, "is_distributed", lambda: False):
        yield
