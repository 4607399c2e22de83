"""The true boxes of a built data set's pictures."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from odet.data.matching import Truth
from odet.engine.datasets import built_sources


def pictures_of(dataset: Any) -> Iterator[tuple[Path, Truth]]:
    """In the order of its results."""
    for source in built_sources(dataset):
        for index, info in enumerate(source.data_infos):
            annotation = source.get_ann_info(index)
            crowds, labels = _crowds(source, info, annotation)
            boxes = np.reshape(annotation["bboxes"], (-1, 4))
            truth = Truth(boxes, np.asarray(annotation["labels"], int), crowds, labels)
            yield picture_file(source, info), truth


def picture_file(source: Any, info: dict[str, Any]) -> Path:
    return Path(source.img_prefix or "", info.get("img_info", info)["filename"])


def _crowds(source: Any, info: dict[str, Any], annotation: Any) -> tuple[np.ndarray, np.ndarray]:
    if annotation.get("labels_ignore") is not None:
        boxes = np.reshape(annotation["bboxes_ignore"], (-1, 4))
        return boxes, np.asarray(annotation["labels_ignore"], int)
    # COCO's data set gives its crowds no labels.
    records = source.coco.img_ann_map.get(info["id"], ()) if hasattr(source, "coco") else ()
    crowds = [r for r in records if r.get("iscrowd") and r["category_id"] in source.cat2label]
    boxes = np.reshape([record["bbox"] for record in crowds], (-1, 4)).astype(float)
    boxes[:, 2:] += boxes[:, :2]
    return boxes, np.array([source.cat2label[record["category_id"]] for record in crowds], int)
