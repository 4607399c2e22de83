"""Open one picture, and tell what training would make of it."""

import base64
import hashlib
import io
import re
import warnings
from pathlib import Path
from typing import IO, Literal

import cv2
import numpy as np
import simplejpeg
from msgspec import Struct
from PIL import ExifTags, Image

from odet.data.annotations import Picture
from odet.data.parsing import parse_json
from odet.findings import OdetError

MOST_PIXELS = 150_000_000
THUMBNAIL_SIDE = 16
_LARGEST_FILE = 2**30
_TURNED_BY_OPENCV = ("JPEG", "MPO", "PNG", "WEBP")  # A TIFF's size is already the turned one.
# Of libjpeg's complaints, those that mean lost pixels. A few stray bytes are only padding.
_LOSS = re.compile(r"Premature end|Corrupt JPEG data: (?!\d\d? extraneous)")


class Facts(Struct, array_like=True, gc=False):
    width: int = 0
    height: int = 0
    """As stored, before the orientation is applied."""
    orientation: int = 1
    fault: Literal["unreadable", "damaged", "too-large"] | None = None
    """A damaged picture loads, with parts of it wrong."""
    detail: str = ""
    digest: bytes = b""
    thumbnail: bytes = b""
    """Grey and square."""

    @property
    def shown_size(self) -> tuple[int, int]:
        """After the EXIF orientation, which MMDetection applies."""
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)


def is_embedded(file: str) -> bool:
    """LabelMe may keep a picture inside its annotation file."""
    return file.lower().endswith(".json")


def open_picture(file: str) -> IO[bytes]:
    if is_embedded(file):
        return io.BytesIO(base64.b64decode(parse_json(Path(file))["imageData"]))
    return Path(file).open("rb")


def measure(picture: Picture) -> None:
    """Give a picture that has no declared size its real one. Only the header is read."""
    if picture.width and picture.height:
        return
    picture.width = picture.height = 0
    if picture.file is not None:
        try:
            with open_picture(picture.file) as stream, warnings.catch_warnings(action="ignore"):
                picture.width, picture.height = read_header(stream).shown_size
        except (OSError, ValueError, OdetError):
            return  # The check of the pictures says why.
        picture.is_measured = True


def inspect(file: str) -> Facts:
    """Decode the whole picture, if it is within the limits."""
    try:
        with open_picture(file) as stream:
            facts = read_header(stream)
            if stream.seek(0, io.SEEK_END) > _LARGEST_FILE:
                facts.fault, facts.detail = "too-large", "the file is above 1 GB"
            if facts.fault is None:
                stream.seek(0)
                _decode(stream.read(), facts)
            return facts
    except (OSError, ValueError, OdetError, cv2.error) as error:
        return Facts(fault="unreadable", detail=getattr(error, "strerror", None) or str(error))


def read_header(stream: IO[bytes]) -> Facts:
    too_large = f"it has more than {MOST_PIXELS:,} pixels"
    try:
        image = Image.open(stream)
        # The base class's method, since PNG's would decode the picture.
        exif = Image.Image.getexif(image) if image.format in _TURNED_BY_OPENCV else {}
    except Image.DecompressionBombError:
        return Facts(fault="too-large", detail=too_large)
    except (OSError, SyntaxError, ValueError):
        return Facts()  # OpenCV, which training uses, has the last word.
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    facts = Facts(*image.size, orientation=int(orientation) if orientation in range(1, 9) else 1)
    if facts.width * facts.height > MOST_PIXELS:
        facts.fault, facts.detail = "too-large", too_large
    return facts


def _decode(content: bytes, facts: Facts) -> None:
    grey, complaint = None, ""
    if facts.width and content.startswith(b"\xff\xd8"):
        try:  # Quick at an eighth of the size, and strict where OpenCV only prints a warning.
            grey = simplejpeg.decode_jpeg(content, "GRAY", min_width=64, min_height=64)
        except ValueError as error:
            complaint = str(error)
    if grey is None and content:
        flags = cv2.IMREAD_GRAYSCALE | cv2.IMREAD_IGNORE_ORIENTATION
        grey = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if grey is None:
        kind = "cut short or damaged" if facts.width or complaint else "no whole picture"
        facts.fault, facts.detail = "unreadable", f"it is {kind} (size in bytes: {len(content):,})"
        return
    if not facts.width:
        facts.height, facts.width = grey.shape[:2]
    if _LOSS.search(complaint):
        facts.fault, facts.detail = "damaged", complaint
    facts.digest = hashlib.blake2b(content, digest_size=16).digest()
    size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    facts.thumbnail = cv2.resize(grey, size, interpolation=cv2.INTER_AREA).tobytes()
