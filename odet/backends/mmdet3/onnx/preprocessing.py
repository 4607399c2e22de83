"""Describe a test pipeline of MMDetection 3, and the model's `data_preprocessor` after it."""

from dataclasses import replace
from typing import Any

import numpy as np
from mmcv import transforms as of_mmcv
from mmdet.datasets import transforms
from mmdet.models import DetDataPreprocessor
from mmdet.registry import TRANSFORMS

from odet.config.components import component_class, has_role
from odet.config.sections import Section
from odet.engine.onnx import not_exportable
from odet.engine.onnx.preprocessing import Preprocessing

_KEY = "model.data_preprocessor"
_EXTREME_SHAPES = ((1000, 1000), (1000, 1), (1, 1000))


def preprocessing_of(source: Section, detector: Any) -> Preprocessing:
    described, part = Preprocessing.of(source, _after), detector.data_preprocessor
    if type(part) is not DetDataPreprocessor:
        raise not_exportable(f"model.json cannot describe its {type(part).__name__}", _KEY)
    mean, std = np.zeros(3), np.ones(3)
    if part._enable_normalize:
        mean, std = (one.flatten().cpu().numpy() for one in (part.mean, part.std))
    described = described.normalised(mean, std, swaps_channels=part._channel_conversion)
    if not described.pads:
        value = (float(part.pad_value),) * 3
        return replace(described, pad_to_multiple=part.pad_size_divisor, pad_value=value)
    if not _always_gives_multiples(described, part.pad_size_divisor):
        reason = "model.json describes one padding, and this adds another to that of the pipeline"
        raise not_exportable(reason, f"{_KEY}.pad_size_divisor")
    return described


def _always_gives_multiples(described: Preprocessing, divisor: int) -> bool:
    padded, *others = {described.shapes(*shape)[1] for shape in _EXTREME_SHAPES}
    factors = (described.pad_to_multiple,) if others else padded
    return all(factor % divisor == 0 for factor in factors)


def _after(described: Preprocessing, step: Section) -> Preprocessing | None:
    kind = component_class(step.values, "transform")
    if kind is transforms.PackDetInputs or has_role(step.values, "annotation loader"):
        return described
    if has_role(step.values, "test-time augmentation"):
        raise not_exportable("it uses test-time augmentation", step.key)
    built = TRANSFORMS.build(dict(step.values))
    if kind is of_mmcv.LoadImageFromFile and built.color_type == "color":
        return described
    if described.pads:  # The padding must come last.
        return None
    if kind in (transforms.Resize, of_mmcv.Resize) and described.size is None:
        is_usual = (built.backend, built.interpolation) == ("cv2", "bilinear")
        return described.resized(built.scale, keep_ratio=built.keep_ratio) if is_usual else None
    if kind in (transforms.Pad, of_mmcv.Pad) and built.padding_mode == "constant":
        return described.padded(built, built.size and built.size[::-1])
    return None
