"""A test pipeline as a few plain values, which a program without MMDetection can follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import cv2
import numpy as np

from odet.config.sections import Section
from odet.engine.onnx import not_exportable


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
    def of(cls, source: Section, after: Callable[[Self, Section], Self | None]) -> Self:
        """Describe the pipeline of a dataset's section. Raises `OdetError` if that fails.

        `after` adds one step to a description, or gives None if it cannot.
        """
        described = cls()
        for step in (one for one in source.walk("pipeline") if one.get("type")):
            if (extended := after(described, step)) is None:
                reason = f"model.json cannot describe this {step.get('type')} step"
                raise not_exportable(reason, step.key)
            described = extended
        if described.size is None:
            raise not_exportable("its pipeline sets no image size", source.key_of("pipeline"))
        return described

    @property
    def pads(self) -> bool:
        return self.pad_to_multiple > 1 or self.pad_to_square or any(self.pad_to_size)

    def resized(self, size: Any, *, keep_ratio: bool) -> Self:
        size = size and tuple(sorted(size, reverse=True) if keep_ratio else size)
        return replace(self, size=size, keep_ratio=keep_ratio)

    def padded(self, step: Any, size: Sequence[int] | None) -> Self:
        """After a built `Pad` transform, whose `size` is given as height and width."""
        value = step.pad_val.get("img", 0) if isinstance(step.pad_val, dict) else step.pad_val
        return replace(
            self,
            pad_to_multiple=step.size_divisor or 1,
            pad_to_square=step.pad_to_square,
            pad_to_size=tuple(size or (0, 0)),
            pad_value=tuple(np.broadcast_to(value, 3).tolist()),
        )

    def normalised(self, mean: np.ndarray, std: np.ndarray, *, swaps_channels: bool) -> Self:
        """If the padding came first, it is normalised along with the image."""
        order = slice(None, None, -1 if swaps_channels else 1)
        padding = (np.array(self.pad_value)[order] - mean) / std * self.pads
        means, stds, values = (tuple(np.resize(one, 3).tolist()) for one in (mean, std, padding))
        return replace(self, channels=self.channels[order], mean=means, std=stds, pad_value=values)

    def shapes(self, height: int, width: int) -> tuple[tuple[int, int], tuple[int, ...]]:
        """The height and width of such an image after resizing, and after padding."""
        assert self.size is not None
        resized = self.size[::-1]
        if self.keep_ratio:
            scale = min(self.size[0] / max(height, width), self.size[1] / min(height, width))
            resized = int(height * scale + 0.5), int(width * scale + 0.5)
        sides = np.maximum([max(resized)] * 2 if self.pad_to_square else resized, self.pad_to_size)
        return resized, tuple((sides + -sides % self.pad_to_multiple).tolist())

    def inputs(self, image: np.ndarray) -> list[np.ndarray]:
        """The inputs of the graph for a BGR image. The example in docs/export.md does the same."""
        (height, width), sides = self.shapes(*image.shape[:2])
        resized = cv2.resize(image, (width, height))[..., :: -1 if self.channels == "RGB" else 1]
        padded = np.full((*sides, 3), self.pad_value, np.float32)
        padded[:height, :width] = (resized - self.mean) / self.std
        shapes = (np.array(shape, np.float32) for shape in ((height, width), image.shape[:2]))
        return [padded.transpose(2, 0, 1)[None].copy(), *shapes]
