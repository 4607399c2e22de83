"""Read and change the samples, batches and results of MMDetection 3."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.structures.bbox import BaseBoxes
from mmdet.structures.mask import BitmapMasks, PolygonMasks, encode_mask_results
from mmengine.structures import BaseDataElement, InstanceData
from pycocotools import mask as mask_codec

from odet.data.detections import Detections

_OF_OBJECTS = ("gt_bboxes", "gt_bboxes_labels", "gt_masks", "gt_ignore_flags")
_PACKED = {"gt_bboxes": "bboxes", "gt_labels": "labels", "gt_masks": "masks"}


def unwrap(value: Any) -> Any:
    return value.tensor if isinstance(value, BaseBoxes) else value


def content_of(value: Any) -> Any:
    if isinstance(value, BaseDataElement):
        return dict(value.all_items())
    return value.masks if isinstance(value, BitmapMasks | PolygonMasks) else unwrap(value)


def sample_parts(sample: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(packed := sample.get("data_samples"), BaseDataElement):
        image, boxes, labels, masks = map(sample.get, ("img", *_OF_OBJECTS[:3]))
        objects = {"gt_bboxes": unwrap(boxes), "gt_labels": labels, "gt_masks": masks}
        return {"img": image, "img_metas": sample, **objects}
    instances = packed.get("gt_instances", {})
    objects = {ours: unwrap(instances.get(theirs)) for ours, theirs in _PACKED.items()}
    return {"img": sample.get("inputs"), "img_metas": _metadata(packed), **objects}


def _metadata(packed: BaseDataElement) -> dict[str, Any]:
    file = packed.get("img_path")
    return {**packed.metainfo, "filename": file, "ori_filename": file and Path(file).name}


def _data_samples(batch: Any) -> list[Any]:
    packed = batch.get("data_samples") if isinstance(batch, Mapping) else None
    # A semi-supervised batch has a list for each branch.
    return list(packed) if isinstance(packed, list | tuple) else []


def batch_parts(batch: Any) -> Mapping[str, Any]:
    if not (packed := _data_samples(batch)):
        return {}
    parts = [sample_parts({"data_samples": one}) for one in packed]
    listed = {name: [one[name] for one in parts] for name in ("img_metas", *_PACKED)}
    present = {name: each for name, each in listed.items() if each[0] is not None}
    return {**present, "img": batch.get("inputs")}


def input_shapes(sample: dict[str, Any]) -> list[torch.Size]:
    inputs = sample["inputs"]
    return [one.shape for one in inputs] if isinstance(inputs, list) else [inputs.shape]


def keep_objects(sample: dict[str, Any], rows: Any, boxes: np.ndarray | None = None) -> None:
    sample |= {key: sample[key][rows] for key in _OF_OBJECTS if key in sample}
    if boxes is not None:
        kind = type(sample["gt_bboxes"])
        sample["gt_bboxes"] = kind(boxes.copy()) if issubclass(kind, BaseBoxes) else boxes


def with_image(sample: dict[str, Any], image: torch.Tensor) -> dict[str, Any]:
    return sample | {"inputs": image}


def with_own_annotations(sample: dict[str, Any]) -> dict[str, Any]:
    packed = _data_samples(sample) or [sample.get("data_samples")]
    masks = (sample_parts({"data_samples": one})["gt_masks"] for one in packed)
    pixels = (sample["inputs"], *(getattr(one, "masks", None) for one in masks))
    return deepcopy(sample, {id(one): one for one in pixels if one is not None})


def without_boxes(sample: dict[str, Any]) -> dict[str, Any]:
    sample = deepcopy(sample)
    if isinstance(packed := sample.get("data_samples"), BaseDataElement):
        none = np.zeros(0, np.int64)
        emptied = {name: objects[none] for name, objects in packed.gt_instances.items()}
        packed.gt_instances = InstanceData(**emptied)
    return sample


def last_image_metadata(unpacked: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [unpacked["data_samples"][-1].metainfo]


def set_last_image_metadata(unpacked: Mapping[str, Any], changes: Sequence[dict[str, Any]]) -> None:
    unpacked["data_samples"][-1].set_metainfo(*changes)


def batch_images(batch: Any) -> list[tuple[str, str]]:
    packed = _data_samples(batch)
    # Test-time augmentation gives the images of each variant in turn.
    described = map(_metadata, packed[0] if isinstance(packed[0], Sequence) else packed)
    return [(one["filename"], one["ori_filename"]) for one in described]


def with_masks_encoded(result: Any) -> Any:
    """A dictionary on the CPU, as MMDetection's own `--out` saves it."""
    if not isinstance(result, BaseDataElement):
        return result
    kept = result.cpu().to_dict()
    for name in ("gt_instances", "ignored_instances"):
        if name in kept:
            kept[name] = {key: unwrap(one) for key, one in kept[name].items() if key != "masks"}
    if torch.is_tensor(masks := kept.get("pred_instances", {}).get("masks")):
        kept["pred_instances"]["masks"] = encode_mask_results(masks.numpy())
    return kept


def mask_tensor(masks: Sequence[Any], size: Sequence[int]) -> torch.Tensor:
    """Of arrays or of run-length masks."""
    arrays = [mask_codec.decode(one) if isinstance(one, dict) else one for one in masks]
    return torch.from_numpy(np.array(arrays, bool).reshape(len(arrays), *size[:2]))


def as_result(found: Detections, classes: int, source: Any, index: int) -> Any:
    """Metrics read the ground truth from what the pipeline has packed."""
    packed = source[index]["data_samples"]
    result = packed[0] if isinstance(packed, list) else packed
    result.pred_instances = predicted_instances(found, result.ori_shape)
    return result


def predicted_instances(found: Detections, size: Sequence[int]) -> InstanceData:
    instances = InstanceData(
        bboxes=torch.as_tensor(found.boxes, dtype=torch.float32),
        scores=torch.as_tensor(found.scores, dtype=torch.float32),
        labels=torch.as_tensor(found.labels, dtype=torch.int64),
    )
    if found.masks is not None:
        instances.masks = mask_tensor(found.masks, size)
    return instances


def result_like(like: Any, found: Detections, source: Any, index: int) -> Any:
    return as_result(found, 0, source, index)
