"""Make COCO evaluation fast, keep each class's AP, and fix the other metrics."""

from functools import partial
from multiprocessing import cpu_count
from multiprocessing.pool import ThreadPool
from queue import Queue
from threading import Thread
from types import SimpleNamespace
from typing import Any

import numpy as np
from mmdet.evaluation.functional import mean_ap, panoptic_utils, recall
from mmdet.evaluation.metrics import coco_metric, crowdhuman_metric, openimages_metric, voc_metric
from mmengine.dist import collect_results
from mmengine.evaluator import metric
from pycocotools import cocoeval

from odet.backends.common import PatchedModule
from odet.backends.common.available import is_stock
from odet.backends.common.coco import COCOeval, keeping_voc_metrics, ragged_array, summarize


def install() -> None:
    # Keep each class's AP, which MMDetection only prints.
    cocoeval.COCOeval.summarize = summarize
    for module in (voc_metric, openimages_metric):
        module.eval_map = partial(keeping_voc_metrics, module.eval_map)
    # A fork's own evaluation may use any part of pycocotools' evaluator, or another.
    is_usual = coco_metric.COCOeval is cocoeval.COCOeval
    if is_usual and is_stock(coco_metric.CocoMetric, "compute_metrics"):
        coco_metric.COCOeval = COCOeval
    # Spawned processes would import MMDetection without `setup()`, and hang the pool.
    mean_ap.Pool = ThreadPool
    crowdhuman_metric.Process, crowdhuman_metric.Queue = Thread, Queue
    panoptic_utils.multiprocessing = SimpleNamespace(Pool=ThreadPool, cpu_count=cpu_count)
    recall.np = PatchedModule(np, array=ragged_array)
    metric.collect_results = collect


def collect(results: list[Any], size: int, device: str = "cpu", tmpdir: str | None = None) -> Any:
    """By default, MMEngine's ranks meet in the working directory, which machines do not share."""
    return collect_results(results, size, "cpu" if tmpdir else "gpu", tmpdir)
