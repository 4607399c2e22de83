"""Make COCO evaluation fast, keep each class's AP, and fix the other datasets' metrics."""

import glob
from copy import copy
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mmcv
import numpy as np
from mmdet.core import eval_map
from mmdet.core.evaluation import mean_ap, recall
from mmdet.datasets import CocoDataset, coco
from pycocotools import cocoeval

from odet.backends.common import PatchedModule
from odet.backends.common.available import class_or_empty, is_stock, module_or_empty, replace_stock
from odet.backends.common.coco import Boxes, COCOeval, keeping_voc_metrics, ragged_array, summarize

CityscapesDataset: Any = class_or_empty("datasets.CityscapesDataset")
OpenImagesDataset: Any = class_or_empty("datasets.OpenImagesDataset")

_stock_evaluate = CocoDataset.evaluate
_SERIALISERS = ("format_results", "results2json", "_det2json", "xyxy2xywh", "evaluate_det_segm")
_STOCK_SERIALISERS = {
    name: getattr(CocoDataset, name) for name in _SERIALISERS if hasattr(CocoDataset, name)
}


def install() -> None:
    # Keep each class's AP, which MMDetection only prints.
    cocoeval.COCOeval.summarize = summarize
    for name in ("custom", "openimages", "voc"):
        if getattr(module := module_or_empty(f"datasets.{name}"), "eval_map", None) is eval_map:
            module.eval_map = partial(keeping_voc_metrics, mean_ap.eval_map)
    # Match detections with hotcoco, and pass boxes to it without a JSON file.
    # A fork's own evaluation may use any part of pycocotools' evaluator, or another.
    if coco.COCOeval is cocoeval.COCOeval and is_stock(
        CocoDataset, "evaluate", *_STOCK_SERIALISERS
    ):
        coco.COCOeval = COCOeval
        coco.mmcv = PatchedModule(mmcv, load=_load_unless_boxes)
        CocoDataset.evaluate = _evaluate
    # Let these two evaluate a subset of their images.
    replace_stock(CityscapesDataset, evaluate=_evaluate_cityscapes)
    replace_stock(OpenImagesDataset, get_meta_from_file=_look_up_sizes)
    # Spawned processes would import MMDetection without `setup()`, and hang the pool.
    mean_ap.Pool = ThreadPool
    recall.np = PatchedModule(np, array=ragged_array)


def _evaluate(
    self: CocoDataset,
    results: list[Any],
    metric: str | list[str] = "bbox",
    logger: Any = None,
    jsonfile_prefix: str | None = None,
    *settings: Any,
    **more: Any,
) -> dict[str, Any]:
    """Skip writing and reading JSON, which takes most of the time, unless the file is wanted."""
    inherits = all(getattr(type(self), name) is one for name, one in _STOCK_SERIALISERS.items())
    if inherits and jsonfile_prefix is None and _are_boxes(results):
        self = _without_files(self)
    return _stock_evaluate(self, results, metric, logger, jsonfile_prefix, *settings, **more)


def _are_boxes(results: list[Any]) -> bool:
    return all(isinstance(one, list) and len(one) == len(results[0]) for one in results)


def _without_files(dataset: CocoDataset) -> CocoDataset:
    clone = copy(dataset)
    clone.coco = copy(dataset.coco)
    clone.coco.loadRes = Boxes.loaded
    clone.results2json = lambda results, prefix: dict.fromkeys(
        ("bbox", "proposal"), Boxes.of(clone, results)
    )
    return clone


def _load_unless_boxes(file: Any, **settings: Any) -> Any:
    return file if isinstance(file, Boxes) else mmcv.load(file, **settings)


def _evaluate_cityscapes(
    self: CityscapesDataset,
    results: list[Any],
    metric: str | list[str] = "bbox",
    logger: Any = None,
    outfile_prefix: str | None = None,
    *settings: Any,
    **more: Any,
) -> dict[str, Any]:
    metrics, values = [metric] if isinstance(metric, str) else metric, {}
    if "cityscapes" in metrics:
        from cityscapesscripts.evaluation import evalInstanceLevelSemanticLabeling

        # Nothing needs these files. One would land in the working directory, and fail on NumPy 2.
        evalInstanceLevelSemanticLabeling.writeDict2JSON = lambda content, file: None
        cityscapes = module_or_empty("datasets.cityscapes")
        cityscapes.glob = SimpleNamespace(glob=partial(_truth_of_own_images, self))
        values.update(self._evaluate_cityscapes(results, outfile_prefix, logger))
    if others := [name for name in metrics if name != "cityscapes"]:
        as_coco = CocoDataset.__new__(CocoDataset)  # Cityscapes formats results in its own way.
        vars(as_coco).update(vars(self))
        values.update(as_coco.evaluate(results, others, logger, outfile_prefix, *settings, **more))
    return values


def _truth_of_own_images(dataset: CityscapesDataset, pattern: str) -> list[str]:
    def frame(file: str) -> tuple[str, ...]:
        return tuple(Path(file).name.split("_")[:3])  # City, sequence and number.

    own = {frame(info["filename"]) for info in dataset.data_infos}
    return [file for file in glob.glob(pattern) if frame(file) in own]  # noqa: PTH207


def _look_up_sizes(self: OpenImagesDataset, meta_file: str = "") -> None:
    metas = mmcv.load(meta_file, file_format="pkl", file_client_args=self.file_client_args)
    sizes = {Path(meta["filename"]).name: meta["ori_shape"][:2] for meta in metas}
    names = (info.get("img_info", info)["filename"] for info in self.data_infos)
    self.test_img_shapes += [sizes[Path(name).name] for name in names]
