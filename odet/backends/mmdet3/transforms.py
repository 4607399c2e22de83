"""The training transforms that a recipe adds, for the samples of MMDetection 3."""

from typing import Any

import numpy as np
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks
from mmengine.registry import TRANSFORMS, Registry

from odet.backends.common import augmentation
from odet.backends.common.augmentation import Objects, Sample

_TRANSFORMS = Registry("transform", parent=TRANSFORMS, scope="odet")


class _Layout:
    """A sample has fixed keys. Ignored boxes are among the others, with a flag."""

    bitmap_masks = BitmapMasks

    def objects(self, sample: Sample) -> list[Objects]:
        arrays = [key for key in ("gt_bboxes_labels", "gt_ignore_flags") if key in sample]
        return [Objects("gt_bboxes", arrays, "gt_masks" if "gt_masks" in sample else None)]

    def maps(self, sample: Sample) -> list[str]:
        return ["gt_seg_map"] if "gt_seg_map" in sample else []

    def targets(self, sample: Sample) -> np.ndarray:
        return self.corners(sample["gt_bboxes"])[sample["gt_ignore_flags"] == 0]

    def corners(self, boxes: Any) -> np.ndarray:
        return boxes.numpy() if isinstance(boxes, HorizontalBoxes) else boxes

    def boxes_like(self, boxes: Any, corners: np.ndarray) -> Any:
        return HorizontalBoxes(corners) if isinstance(boxes, HorizontalBoxes) else corners

    def shape(self, image: np.ndarray) -> tuple[int, ...]:
        return image.shape[:2]


@_TRANSFORMS.register_module()
class RandomTile(augmentation.RandomTile):
    layout = _Layout()


@_TRANSFORMS.register_module()
class ScaleJitter(augmentation.ScaleJitter):
    layout = _Layout()


@_TRANSFORMS.register_module()
class Mosaic(augmentation.Mosaic):
    layout = _Layout()


_TRANSFORMS.register_module(module=augmentation.ColorJitter)
