"""Make thumbnails for the pages. OpenCV decodes them, so that they look as they do in training."""

import base64

import cv2
import numpy as np

from odet.data.images import ImageFacts, open_image
from odet.diagnostics.findings import OdetError

_LONGEST_SIDE, _QUALITY = 400, 70
_REDUCTIONS = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}


def thumbnail(
    file: str, facts: ImageFacts, *, apply_exif: bool, longest_side: int = _LONGEST_SIDE
) -> str | None:
    """A data URI, or None if the file can no longer be read."""
    flags = _reduction(facts, longest_side) | (0 if apply_exif else cv2.IMREAD_IGNORE_ORIENTATION)
    try:
        with open_image(file) as stream:
            pixels = cv2.imdecode(np.frombuffer(stream.read(), np.uint8), flags)
    except (OSError, ValueError, OdetError, cv2.error):
        return None
    return None if pixels is None else as_thumbnail(pixels, longest_side)


def as_thumbnail(pixels: np.ndarray, longest_side: int = _LONGEST_SIDE) -> str:
    """BGR pixels as a data URI."""
    small = shrunk(pixels, longest_side)
    _, jpeg = cv2.imencode(".jpg", small, (cv2.IMWRITE_JPEG_QUALITY, _QUALITY))
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.tobytes()).decode()


def shrunk(pixels: np.ndarray, longest_side: int = _LONGEST_SIDE) -> np.ndarray:
    height, width = pixels.shape[:2]
    if (scale := longest_side / max(width, height)) >= 1:
        return pixels
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def _reduction(facts: ImageFacts, longest_side: int) -> int:
    """The flag that decodes it at the smallest sufficient size, which is far faster for a JPEG."""
    shorter, longer = sorted((facts.width, facts.height))
    limit = min(longer / longest_side, shorter)
    return next((flag for times, flag in _REDUCTIONS.items() if times <= limit), cv2.IMREAD_COLOR)
