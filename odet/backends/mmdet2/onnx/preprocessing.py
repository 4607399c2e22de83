"""A test pipeline as a few plain values, which a program without MMDetection can follow."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Self

import cv2
import numpy as np
from mmdet.datasets import PIPELINES, pipelines

from odet.backends.mmdet2.onnx import not_exportable
from odet.config.components import component_class
from odet.config.sections import Section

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


@dataclass(frozen=True)
class Preprocessing:
    """The steps are, in order: resize, order the channels, normalise, and pad right and below.

    The names of the fields are the keys of `preprocessing` in `model.json`.
    """

    size: tuple[int, int] | None = None
    """With `keep_ratio`, the limits of the longer and shorter side. Otherwise width and height."""
    keep_ratio: bool = True
    channels: str = "BGR"
    mean: tuple[float, ...] = (0, 0, 0)
    std: tuple[float, ...] = (1, 1, 1)
    pad_to_multiple: int = 1
    pad_to_square: bool = False
    pad_to_size: tuple[int, ...] = (0, 0)
    """Height and width."""
    pad_value: tuple[float, ...] = (0, 0, 0)

    @classmethod
    def of(cls, source: Section) -> Self:
        """Describe the pipeline of a dataset's section. Raises `OdetError` if that fails."""
        described = cls()
        for step in source.walk("pipeline"):
            if step.get("type"):
                described = described._after(step)
        if described.size is None:
            raise not_exportable("its pipeline sets no image size", source.key_of("pipeline"))
        return described

    def _after(self, step: Section) -> Self:
        kind = component_class(step.values, "transform")
        if kind in _WITHOUT_EFFECT:
            return self
        built = SimpleNamespace(
            **_BEFORE_THEY_WERE_SETTINGS | vars(PIPELINES.build(dict(step.values)))
        )
        if kind is pipelines.LoadImageFromFile and built.color_type == "color":
            return replace(self, channels=built.channel_order.upper())
        if kind is pipelines.MultiScaleFlipAug and built.scale_key == "scale":
            if len(built.img_scale) > 1 or built.flip:
                raise not_exportable("it uses test-time augmentation", step.key)
            return replace(self, size=built.img_scale[0])
        if kind is pipelines.Resize and (built.backend, built.interpolation) == ("cv2", "bilinear"):
            size: Any = self.size and (*sorted(self.size, reverse=True),)
            return replace(
                self, keep_ratio=built.keep_ratio, size=size if built.keep_ratio else self.size
            )
        if kind is pipelines.Normalize:
            return self._normalised(built)
        if kind is pipelines.Pad:
            value = (
                built.pad_val.get("img", 0) if isinstance(built.pad_val, dict) else built.pad_val
            )
            return replace(
                self,
                pad_to_multiple=built.size_divisor or 1,
                pad_to_square=built.pad_to_square,
                pad_to_size=tuple(built.size or (0, 0)),
                pad_value=tuple(np.broadcast_to(value, 3).tolist()),
            )
        raise not_exportable(f"model.json cannot describe this {step.get('type')} step", step.key)

    def _normalised(self, step: Any) -> Self:
        """If `Pad` came first, the padding is normalised along with the image."""
        order = slice(None, None, -1 if step.to_rgb else 1)
        is_padded = self.pad_to_multiple > 1 or self.pad_to_square or any(self.pad_to_size)
        padding = (np.array(self.pad_value)[order] - step.mean) / step.std * is_padded
        mean, std, pad_value = (tuple(one.tolist()) for one in (step.mean, step.std, padding))
        return replace(self, channels=self.channels[order], mean=mean, std=std, pad_value=pad_value)

    def inputs(self, image: np.ndarray) -> list[np.ndarray]:
        """The inputs of the graph for a BGR image. The example in docs/export.md does the same."""
        assert self.size is not None
        (height, width), size = image.shape[:2], self.size
        if self.keep_ratio:
            scale = min(size[0] / max(height, width), size[1] / min(height, width))
            size = int(width * scale + 0.5), int(height * scale + 0.5)
        resized = cv2.resize(image, size)[..., :: -1 if self.channels == "RGB" else 1]
        sides = np.maximum([max(size)] * 2 if self.pad_to_square else size[::-1], self.pad_to_size)
        sides = -(-sides // self.pad_to_multiple) * self.pad_to_multiple
        padded = np.full((*sides, 3), self.pad_value, np.float32)
        padded[: size[1], : size[0]] = (resized - self.mean) / self.std
        shapes = (np.array(shape, np.float32) for shape in (size[::-1], (height, width)))
        return [padded.transpose(2, 0, 1)[None].copy(), *shapes]
