"""Fix MMDetection's datasets, and let a dataset's config ask for a subset."""

from functools import partial
from typing import Any

import mmcv
import numpy as np
from mmcv.utils import build_from_cfg
from mmdet.datasets import builder, custom
from mmdet.datasets.pipelines import loading

from odet.backends.common import PatchedModule, images, subsets
from odet.backends.common.available import class_or_empty, replace_stock
from odet.backends.common.coco import cut_index

VOCDataset: Any = class_or_empty("datasets.VOCDataset")
_EVALUATED_BY_INDEX = tuple(
    class_or_empty(f"datasets.{name}") for name in ("CocoPanopticDataset", "LVISDataset")
)

# The attributes of a dataset that have one entry for each image. A COCO evaluation takes its
# ground truth from `img_ids`, so the images that are dropped do not count as missed.
_PER_IMAGE = ("data_infos", "img_ids", "proposals", "flag")


def install() -> None:
    # In place, not as registered subclasses: users derive from the stock classes.
    replace_stock(VOCDataset, __init__=_init_voc)
    # A subclass with a constructor of its own may be older than this setting.
    custom.CustomDataset.seg_suffix = ".png"
    custom.mmcv = PatchedModule(mmcv, list_from_file=_list_from_file)
    builder.build_from_cfg = build_subset
    images.limit_decoding(loading)


def _init_voc(self: VOCDataset, **kwargs: Any) -> None:
    """The stock class refuses a folder with no year in its path. Only 2007 has its own AP."""
    super(VOCDataset, self).__init__(**kwargs)
    self.year = 2007 if "VOC2007" in self.img_prefix else 2012


def _list_from_file(filename: str) -> list[str]:
    """MMCV's own reader takes a BOM or a blank line for a name."""
    lines = mmcv.list_from_file(filename, encoding="utf-8-sig")
    return [line.strip() for line in lines if line.strip()]


def build_subset(cfg: dict[str, Any], registry: Any, default_args: Any = None) -> Any:
    return subsets.build_subset(build_from_cfg, keep_few_boxes, cfg, registry, default_args)


def keep_images(dataset: Any, kept: list[int]) -> None:
    total = len(dataset.data_infos)
    for name in _PER_IMAGE:
        entries = getattr(dataset, name, None)
        if isinstance(entries, np.ndarray):
            setattr(dataset, name, entries[kept])
        elif entries is not None and len(entries) == total:
            setattr(dataset, name, [entries[index] for index in kept])
    if isinstance(dataset, _EVALUATED_BY_INDEX) and dataset.test_mode:
        cut_index(dataset.coco, set(dataset.img_ids))


def limit_redraws(dataset: Any) -> None:
    """Make the dataset give up if its pipeline rejects every sample. MMDetection tries for ever."""
    if hasattr(dataset, "prepare_train_img"):
        dataset.prepare_train_img = subsets.LimitedRejections(dataset, "prepare_train_img")


def keep_few_boxes(dataset: Any, count: int) -> None:
    """Make every image show its first `count` boxes only, with their labels and masks."""
    dataset.get_ann_info = partial(_first_boxes, dataset, count)


def _first_boxes(dataset: Any, count: int, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    annotation = type(dataset).get_ann_info(dataset, *args, **kwargs)
    total = len(annotation["bboxes"])
    if any(len(annotation[key]) != total for key in ("labels", "masks") if key in annotation):
        return annotation  # They do not pair with boxes by position, as with panoptic segments.
    return {
        key: value[:count] if _is_per_box(key, value, total) else value
        for key, value in annotation.items()
    }


def _is_per_box(key: str, value: Any, boxes: int) -> bool:
    listed = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return listed and len(value) == boxes and not key.endswith("_ignore")
