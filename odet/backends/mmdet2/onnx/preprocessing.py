"""Describe a test pipeline of MMDetection 2 as a `Preprocessing`."""

from dataclasses import replace
from types import SimpleNamespace

from mmdet.datasets import PIPELINES, pipelines

from odet.config.components import component_class
from odet.config.sections import Section
from odet.engine.onnx import not_exportable
from odet.engine.onnx.preprocessing import Preprocessing

_WITHOUT_EFFECT = (
    *(pipelines.RandomFlip, pipelines.ImageToTensor),
    *(PIPELINES.get("DefaultFormatBundle"), pipelines.Collect),
)
_BEFORE_THEY_WERE_SETTINGS = {
    "channel_order": "bgr",
    "backend": "cv2",
    "interpolation": "bilinear",
    "pad_to_square": False,
}
"""What the transforms of earlier releases do."""


def preprocessing_of(source: Section) -> Preprocessing:
    return Preprocessing.of(source, _after)


def _after(described: Preprocessing, step: Section) -> Preprocessing | None:
    kind = component_class(step.values, "transform")
    if kind in _WITHOUT_EFFECT:
        return described
    built = SimpleNamespace(**_BEFORE_THEY_WERE_SETTINGS | vars(PIPELINES.build(dict(step.values))))
    if kind is pipelines.LoadImageFromFile and built.color_type == "color":
        return replace(described, channels=built.channel_order.upper())
    if kind is pipelines.MultiScaleFlipAug and built.scale_key == "scale":
        if len(built.img_scale) > 1 or built.flip:
            raise not_exportable("it uses test-time augmentation", step.key)
        return replace(described, size=built.img_scale[0])
    if kind is pipelines.Resize and (built.backend, built.interpolation) == ("cv2", "bilinear"):
        return described.resized(described.size, keep_ratio=built.keep_ratio)
    if kind is pipelines.Normalize:
        return described.normalised(built.mean, built.std, swaps_channels=built.to_rgb)
    if kind is pipelines.Pad:
        return described.padded(built, built.size)
    return None
