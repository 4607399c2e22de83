"""Cut a built data set down in place, so that it keeps its class and all its methods."""

from functools import partial
from typing import Any

import numpy as np
from mmdet.datasets import CocoPanopticDataset, LVISDataset

from odet.findings import OdetError

# What MMDetection's data sets hold one entry of for each picture. COCO scoring takes its ground
# truth from `img_ids`, so the kept pictures are scored against just their own.
_PER_PICTURE = ("data_infos", "img_ids", "proposals", "flag")
_PICTURES_SEARCHED = 200
_REJECTIONS_IN_A_ROW = 300


def keep_few_pictures(dataset: Any, count: int) -> None:
    """Keep `count` of the first pictures, preferring those with boxes."""
    if not hasattr(dataset, "data_infos"):
        raise OdetError(
            "LESS_DATA cannot cut a data set that has no `data_infos` list.",
            code="cannot-cut-data",
            where=type(dataset).__name__,
            remedy="Derive the class from CustomDataset, or set LESS_DATA=0 and LESS_BBOXES=0.",
        )
    total = len(dataset.data_infos)
    candidates = range(min(total, max(count, _PICTURES_SEARCHED)))
    keep_pictures(dataset, sorted(sorted(candidates, key=partial(_is_empty, dataset))[:count]))
    limit_redraws(dataset)


def keep_pictures(dataset: Any, kept: list[int]) -> None:
    total = len(dataset.data_infos)
    for name in _PER_PICTURE:
        entries = getattr(dataset, name, None)
        if isinstance(entries, np.ndarray):
            setattr(dataset, name, entries[kept])
        elif entries is not None and len(entries) == total:
            setattr(dataset, name, [entries[index] for index in kept])
    if isinstance(dataset, CocoPanopticDataset | LVISDataset) and dataset.test_mode:
        _cut_index(dataset.coco, set(dataset.img_ids))


def _cut_index(index: Any, ids: set[Any]) -> None:
    """Panoptic and LVIS scoring go by the pictures in the index, not by `img_ids`."""
    for by_picture in (index.imgs, index.img_ann_map):
        for other in by_picture.keys() - ids:
            del by_picture[other]


def limit_redraws(dataset: Any) -> None:
    """MMDetection draws again for ever while the pipeline rejects samples. Make it give up."""
    if hasattr(dataset, "prepare_train_img"):
        dataset.prepare_train_img = _LimitedRejections(dataset)


class _LimitedRejections:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._in_a_row = 0

    def __call__(self, index: int) -> Any:
        sample = type(self._dataset).prepare_train_img(self._dataset, index)
        self._in_a_row = 0 if sample is not None else self._in_a_row + 1
        if self._in_a_row >= _REJECTIONS_IN_A_ROW:
            raise OdetError(
                f"The pipeline rejected {self._in_a_row} samples in a row.",
                code="empty-split",
                where="data.train",
                remedy="Loosen the filter or crop that leaves no box.",
            )
        return sample


def _is_empty(dataset: Any, index: int) -> bool:
    try:
        return len(dataset.get_ann_info(index)["bboxes"]) == 0
    except KeyError:  # A test split may have no annotations at all.
        return True


def keep_few_boxes(dataset: Any, count: int) -> None:
    """Make every picture show its first `count` boxes only, with their labels and masks."""
    dataset.get_ann_info = partial(_first_boxes, dataset, count)


def _first_boxes(dataset: Any, count: int, index: int) -> dict[str, Any]:
    annotation = type(dataset).get_ann_info(dataset, index)
    total = len(annotation["bboxes"])
    if len(annotation.get("masks", annotation["bboxes"])) != total:
        return annotation  # Panoptic segments do not pair with boxes by position.
    return {
        key: value[:count] if _is_per_box(key, value, total) else value
        for key, value in annotation.items()
    }


def _is_per_box(key: str, value: Any, boxes: int) -> bool:
    listed = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return listed and len(value) == boxes and not key.endswith("_ignore")
