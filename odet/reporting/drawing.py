"""Draw detections on an image."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from matplotlib import font_manager, ft2font
from noto_cjk_sans_otc import FONT_PATH as CJK_FONT
from PIL import Image, ImageColor, ImageDraw, ImageFont

from odet.data.detections import Detections
from odet.data.names import printable
from odet.reporting.colours import class_colours

_MASK_OPACITY = 0.45


class Painter:
    """Draws boxes, masks and captions, with one colour for each class."""

    def __init__(self, classes: Sequence[str]) -> None:
        by_name = class_colours(classes)
        self.colours = [ImageColor.getrgb(by_name[name]) for name in classes]
        """The red, green and blue of each label, as on the pages."""
        classes = list(map(printable, classes))
        fonts = [_font_for(name) for name in classes]
        self.names_without_font = [
            name for name, font in zip(classes, fonts, strict=True) if not font
        ]
        """The class names that no font can draw. The label's number is drawn in their place."""
        self._captions = [
            (name, font) if font else (f"#{label}", str(_font_for("#")))
            for label, (name, font) in enumerate(zip(classes, fonts, strict=True))
        ]

    def paint(self, pixels: np.ndarray, found: Detections) -> Image.Image:
        """`pixels` are BGR or grey."""
        pixels = np.atleast_3d(pixels)
        rgb = (pixels[..., 2::-1] if pixels.shape[2] > 1 else pixels.repeat(3, 2)).astype(np.uint8)
        for label, mask in zip(found.labels, found.masks or (), strict=False):
            tint = np.multiply(self.colours[label], _MASK_OPACITY)
            rgb[mask] = rgb[mask] * (1 - _MASK_OPACITY) + tint
        image = Image.fromarray(rgb)
        pen, unit = ImageDraw.Draw(image), max(max(image.size) / 640, 0.75)
        # The best detection is drawn last, so that nothing covers it.
        best_last = [*zip(found.boxes.tolist(), found.labels, found.scores, strict=True)][::-1]
        for (left, top, right, bottom), label, _ in best_last:
            corners = left, top, max(left, right), max(top, bottom)
            pen.rectangle(corners, outline=self.colours[label], width=round(2 * unit))
        for (left, top, _, _), label, score in best_last:
            name, font_file = self._captions[label]
            text, font = f" {name} {score:.2f} ", _font(font_file, round(13 * unit))
            width, height = pen.textlength(text, font), round(17 * unit)
            left, top = max(min(left, image.width - width), 0), max(top - height, 0)
            pen.rectangle((left, top, left + width, top + height), self.colours[label])
            pen.text((left, top + height / 2), text, "black", font, anchor="lm")
        return image


@cache
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


def _font_for(name: str) -> str | None:
    needed = {ord(character) for character in f"{name}0.9" if not character.isspace()}
    return next((file for file in _font_files() if needed <= _characters_in(file)), None)


def _font_files() -> Iterator[str]:
    """The two fonts that are installed with odet, and then those of the machine."""
    yield from (font_manager.findfont("DejaVu Sans"), str(CJK_FONT))
    # Matplotlib's "Last Resort" font claims every letter, but draws placeholders.
    yield from (font.fname for font in font_manager.fontManager.ttflist if "Last" not in font.name)


@cache
def _characters_in(file: str) -> set[int]:
    return set(ft2font.FT2Font(file).get_charmap())
