"""Mend MMDetection's data sets, and let a data set's config ask for a subset."""

from collections.abc import Callable
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any

import mmcv
import numpy as np
from mmcv.utils import build_from_cfg
from mmdet.core.evaluation import mean_ap, recall
from mmdet.datasets import VOCDataset, XMLDataset, builder, custom
from mmdet.datasets.api_wrappers import COCOeval

from odet.compat import subsets
from odet.compat.class_scores import keep_coco_scores

_stock_summarize = COCOeval.summarize


def install() -> None:
    # NumPy dropped these. MMDetection uses them, as does much code written for it.
    vars(np).update(int=int, float=float)
    vars(np).setdefault(
        "in1d", lambda values, *rest, **more: np.isin(np.ravel(values), *rest, **more)
    )
    # In place, not as registered subclasses: users derive from the stock classes.
    VOCDataset.__init__ = _init_voc
    COCOeval.summarize = _summarize
    custom.mmcv = _MMCVReadingLists()
    # Spawned scoring processes would import MMDetection without `setup()`, and hang the pool.
    mean_ap.Pool = ThreadPool
    recall.np = _NumPyWithRaggedArrays()
    builder.build_from_cfg = _build_subset


def _init_voc(self: VOCDataset, **kwargs: Any) -> None:
    """The stock class refuses a folder with no year in its path. Only 2007 is scored apart."""
    XMLDataset.__init__(self, **kwargs)
    self.year = 2007 if "VOC2007" in self.img_prefix else 2012


def _summarize(self: COCOeval) -> None:
    """On NumPy 2, pycocotools crashes on `iou_thrs` unless it is an array."""
    self.params.iouThrs = np.asarray(self.params.iouThrs)
    _stock_summarize(self)
    keep_coco_scores(self)


class _MMCVReadingLists:
    """`mmcv` as the data sets see it. Its own reader takes a BOM or a blank line for a name."""

    def __getattr__(self, name: str) -> Any:
        return getattr(mmcv, name)

    @staticmethod
    def list_from_file(filename: str) -> list[str]:
        lines = mmcv.list_from_file(filename, encoding="utf-8-sig")
        return [line.strip() for line in lines if line.strip()]


class _NumPyWithRaggedArrays:
    """`np` as the recall metric sees it. It makes one array of each picture's overlaps."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def array(values: Any, **settings: Any) -> np.ndarray:
        if not (isinstance(values, list) and values and np.ndim(values[0]) == 2):
            return np.array(values, **settings)
        return np.fromiter(values, object, len(values))


def _build_subset(cfg: dict[str, Any], registry: Any, default_args: Any = None) -> Any:
    """Build any data set, honouring the keys that a rehearsal and the debug flags add."""
    cfg = dict(cfg)
    max_pictures, max_boxes = cfg.pop("max_pictures", None), cfg.pop("max_boxes", None)
    if reader := cfg.pop("read_as", None):
        cfg["type"] = _reading_as(registry.get(reader), registry.get(cfg["type"]) or cfg["type"])
    dataset = build_from_cfg(cfg, registry, default_args)
    if max_pictures is not None:
        subsets.keep_few_pictures(dataset, max_pictures)
    if max_boxes is not None:
        subsets.keep_few_boxes(dataset, max_boxes)
    return dataset


def _reading_as(base: Any, cls: Any) -> Callable[..., Any]:
    """Builds a `cls` with its base's reader. A subclass made for that could not be pickled."""

    def build(**settings: Any) -> Any:
        dataset = cls.__new__(cls)
        dataset.load_annotations = partial(base.load_annotations, dataset)
        dataset.__init__(**settings)
        return dataset

    return build
