"""The images that a `Detector` takes, and the result that it gives for each."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from PIL import Image, ImageOps

from odet.data.detections import Detections
from odet.data.tiling import PlacedMask
from odet.diagnostics.findings import OdetError, UsageError, path_remedy
from odet.reporting.drawing import Painter

_TO_BGR = {
    False: {1: cv2.COLOR_GRAY2BGR, 3: cv2.COLOR_RGB2BGR, 4: cv2.COLOR_RGBA2BGR},
    True: {1: cv2.COLOR_GRAY2BGR, 4: cv2.COLOR_BGRA2BGR},
}
"""By whether the array is BGR, and by its number of channels."""


@dataclass(frozen=True, eq=False)
class ImageResult:
    """One image's detections, a row each, with the highest score first."""

    boxes: np.ndarray
    """Left, top, right and bottom, in the pixels of the original image."""
    scores: np.ndarray
    labels: np.ndarray
    masks: np.ndarray | None = field(repr=False)
    """Booleans by detection, row and column. None if the model has no masks."""
    class_names: list[str] = field(repr=False)
    """The name of each label, so that of row `i` is `class_names[labels[i]]`."""

    @classmethod
    def of(cls, found: Detections, size: tuple[int, int], class_names: list[str]) -> Self:
        masks = None if found.masks is None else _stacked(found.masks, size)
        return cls(found.boxes, found.scores, found.labels, masks, class_names)

    def __len__(self) -> int:
        return len(self.scores)

    def to_supervision(self) -> Any:
        """The same detections as a `supervision.Detections`."""
        try:
            import supervision
        except ModuleNotFoundError as error:
            raise OdetError(
                f"This needs the package {error.name}.",
                code="missing-module",
                where="to_supervision",
                remedy="Run `pip install supervision`.",
            ) from error
        return supervision.Detections(
            xyxy=self.boxes,
            mask=self.masks,
            confidence=self.scores,
            class_id=self.labels,
            data={"class_name": np.array(self.class_names)[self.labels]},
        )

    def draw(self, image: Any, *, bgr: bool = False) -> Image.Image:
        """A copy of the image that the detector was given, with these detections drawn on it."""
        if isinstance(pixels := as_source(image, bgr=bgr), Path):
            with Image.open(pixels) as opened:
                return self.draw(opened)
        masks = None if self.masks is None else list(self.masks)
        found = Detections(self.boxes, self.scores, self.labels, masks)
        return Painter(self.class_names).paint(pixels, found)


def _stacked(masks: list[Any], size: tuple[int, int]) -> np.ndarray:
    stack = np.zeros((len(masks), *size[::-1]), bool)
    for layer, mask in zip(stack, masks, strict=True):
        if isinstance(mask, PlacedMask):
            mask.paste(layer)  # The system gives no memory to the pages that stay zero.
        else:
            layer[:] = mask
    return stack


def as_source(image: Any, *, bgr: bool) -> Path | np.ndarray:
    """A file's path, or else the image as BGR bytes."""
    if isinstance(image, str | os.PathLike):
        if (path := Path(image).expanduser()).is_dir():
            remedy = "Give a list of its files, or use odet.predict."
            raise UsageError("This is a folder, and no image.", where=str(image), remedy=remedy)
        if not path.is_file():
            raise UsageError("There is no such file.", where=str(image), remedy=path_remedy())
        return path
    if isinstance(image, Image.Image):
        try:
            upright = ImageOps.exif_transpose(image)  # Pillow decodes a file only now.
        except OSError as error:
            where, remedy = getattr(image, "filename", "") or "image", "Copy the file again."
            message = f"It cannot be decoded: {error}."
            raise OdetError(message, code="damaged-picture", where=where, remedy=remedy) from error
        is_wide = upright.mode.startswith(("I", "F"))  # Converting these would clip their values.
        image, bgr = np.asarray(upright if is_wide else upright.convert("RGB")), False
    _require_image_array(image)
    conversion = _TO_BGR[bool(bgr)].get(np.atleast_3d(image).shape[2])
    return image if conversion is None else cv2.cvtColor(image, conversion)


def _require_image_array(image: Any) -> None:
    if not isinstance(image, np.ndarray):
        message = f"An object of the type {type(image).__name__} is not an image."
        remedy = "Give a file's path, a PIL image or a NumPy array, or a list of them."
    elif (
        image.ndim not in (2, 3) or image.shape[2:] not in ((), (1,), (3,), (4,)) or not image.size
    ):
        message = f"The array's shape is {image.shape}, not height by width by 1, 3 or 4 channels."
        remedy = (
            "Give a batch as a list of images: list(array)."
            if image.ndim == 4
            else "If the channels come first, give array.transpose(1, 2, 0)."
        )
    elif image.dtype != np.uint8:
        message = f"The pixels are of the type {image.dtype}, and their range cannot be known."
        remedy = "Give uint8 from 0 to 255. For values from 0 to 1: (array * 255).astype('uint8')."
    else:
        return
    raise UsageError(message, where="image", remedy=remedy)
