"""The training transforms that a recipe adds, for the samples of MMDetection 2."""

from collections.abc import Iterator

import numpy as np
from mmcv.utils import Registry
from mmdet.core import BitmapMasks
from mmdet.datasets import PIPELINES

from odet.backends.common import augmentation
from odet.backends.common.augmentation import Objects, Sample

_TRANSFORMS = Registry("pipeline", parent=PIPELINES, scope="odet")


class _Layout:
    """A sample lists its keys by kind. Ignored boxes have a key of their own."""

    bitmap_masks = BitmapMasks

    def objects(self, sample: Sample) -> Iterator[Objects]:
        for key in sample["bbox_fields"]:
            labels, masks = key.replace("bboxes", "labels"), key.replace("bboxes", "masks")
            arrays = [labels] if labels != key and labels in sample else []
            yield Objects(key, arrays, masks if masks in sample["mask_fields"] else None)

    def maps(self, sample: Sample) -> list[str]:
        return sample["seg_fields"]

    def targets(self, sample: Sample) -> np.ndarray:
        return sample["gt_bboxes"]

    def corners(self, boxes: np.ndarray) -> np.ndarray:
        return boxes

    def boxes_like(self, boxes: np.ndarray, corners: np.ndarray) -> np.ndarray:
        return corners

    def shape(self, image: np.ndarray) -> tuple[int, ...]:
        return image.shape


@_TRANSFORMS.register_module()
class RandomTile(augmentation.RandomTile):
    layout = _Layout()


@_TRANSFORMS.register_module()
class ScaleJitter(augmentation.ScaleJitter):
    layout = _Layout()


@_TRANSFORMS.register_module()
class Mosaic(augmentation.Mosaic):
    layout = _Layout()


ColorJitter = _TRANSFORMS.register_module()(augmentation.ColorJitter)
