"""Read and change the samples, batches and results of MMDetection 2."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from mmcv.parallel import DataContainer
from mmdet.core import BitmapMasks, PolygonMasks, encode_mask_results

from odet.backends.mmdet2.speed.fast_pipeline import assemble, is_raw
from odet.data.detections import Detections

_OF_OBJECTS = ("gt_bboxes", "gt_labels", "gt_masks")


def unwrap(value: Any) -> Any:
    return value.data if isinstance(value, DataContainer) else value


def content_of(value: Any) -> Any:
    if isinstance(value, DataContainer):
        chunk = value.data[0]
        return assemble(chunk, torch.device("cpu")) if is_raw(chunk) else content_of(chunk)
    return value.masks if isinstance(value, BitmapMasks | PolygonMasks) else value


def sample_parts(sample: dict[str, Any]) -> dict[str, Any]:
    parts = {key: _first_view(sample.get(key)) for key in ("img", *_OF_OBJECTS)}
    return parts | {"img_metas": _first_view(sample.get("img_metas", sample))}


def _first_view(value: Any) -> Any:
    # A test pipeline gives a list, with an entry for each augmentation.
    if isinstance(value, list) and value and not np.isscalar(value[0]):
        value = value[0] if not isinstance(value[0], list) else None
    return unwrap(value)


def input_shapes(sample: dict[str, Any]) -> list[torch.Size]:
    return [view.data.shape for view in sample["img"]]


def batch_parts(batch: Any) -> Mapping[str, Any]:
    return batch if isinstance(batch, Mapping) else {}


def keep_objects(sample: dict[str, Any], rows: Any, boxes: np.ndarray | None = None) -> None:
    sample |= {key: sample[key][rows] for key in _OF_OBJECTS if key in sample}
    if boxes is not None:
        sample["gt_bboxes"] = boxes


def with_image(sample: dict[str, Any], image: torch.Tensor) -> dict[str, Any]:
    sample["img"]._data = image
    return sample


def with_own_annotations(sample: dict[str, Any]) -> dict[str, Any]:
    return {
        key: one if key in ("img", "gt_masks") else deepcopy(one) for key, one in sample.items()
    }


def without_boxes(sample: dict[str, Any]) -> dict[str, Any]:
    sample = deepcopy(sample)
    for key in _OF_OBJECTS:
        if isinstance(held := sample.get(key), DataContainer):
            held._data = _emptied(held.data)
    return sample


def _emptied(objects: Any) -> Any:
    if isinstance(objects, PolygonMasks):  # In early releases, an empty index fails.
        return PolygonMasks([], objects.height, objects.width)
    return objects[np.zeros(0, np.int64)]


def last_image_metadata(unpacked: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [view[-1] for view in unpacked["img_metas"]]


def set_last_image_metadata(unpacked: Mapping[str, Any], changes: Sequence[dict[str, Any]]) -> None:
    for facts, changed in zip(last_image_metadata(unpacked), changes, strict=True):
        facts.update(changed)


def batch_images(batch: dict[str, Any]) -> list[tuple[str, str]]:
    metas = batch["img_metas"]
    of_first_view = (metas[0] if isinstance(metas, list) else metas).data[0]
    return [(meta.get("filename"), meta.get("ori_filename")) for meta in of_first_view]


def with_masks_encoded(result: Any) -> Any:
    if isinstance(result, tuple):
        boxes, masks = result
        return boxes, encode_mask_results(masks)
    if isinstance(result, dict) and "ins_results" in result:
        return {**result, "ins_results": with_masks_encoded(tuple(result["ins_results"]))}
    return result


def as_result(found: Detections, classes: int, source: Any, index: int) -> Any:
    rows = np.column_stack([found.boxes, found.scores]).astype(np.float32)
    boxes = [rows[found.labels == label] for label in range(classes)]
    if found.masks is None:
        return boxes
    of_class = (np.flatnonzero(found.labels == label) for label in range(classes))
    return boxes, [[found.masks[row] for row in own] for own in of_class]


def result_like(like: Any, found: Detections, source: Any, index: int) -> Any:
    if isinstance(like, np.ndarray):  # Proposals.
        return np.column_stack([found.boxes, found.scores]).astype(np.float32)
    by_class = like[0] if isinstance(like, tuple) else like
    found = found if isinstance(like, tuple) else replace(found, masks=None)
    return as_result(found, len(by_class), source, index) if isinstance(by_class, list) else None
