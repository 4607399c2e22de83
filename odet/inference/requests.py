"""What `predict` and `export` are asked to do, and on which files. It imports no torch."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import get_args

from odet.config.extras import ExportFormat
from odet.data.names import is_image_name
from odet.diagnostics.findings import UsageError, path_remedy
from odet.folders import walk

DEFAULT_BATCH_SIZE = 4
DEFAULT_THRESHOLD = 0.3
"""The score threshold for weights whose run recorded none."""
JSON_FILE, DRAWN_FOLDER = "predictions.json", "drawn"
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv"),
    *(".flv", ".mpg", ".mpeg", ".mts", ".m2ts", ".ts", ".3gp", ".ogv"),
)
_LEAST_TILE = 32

TileSize = int | tuple[int, int]
"""A width, or a width and a height."""


@dataclass(frozen=True, kw_only=True)
class DetectionSettings:
    """How a model is run on images."""

    threshold: float | None = None
    tile: TileSize | None = None
    batch_size: int = DEFAULT_BATCH_SIZE

    def __post_init__(self) -> None:
        if not (isinstance(self.threshold or 0, Real) and 0 <= (self.threshold or 0) <= 1):
            message = f"The threshold is {self.threshold!r}."
            raise UsageError(message, where="--threshold", remedy="Give a score from 0 to 1.")
        if self.batch_size < 1:
            message = f"The batch size is {self.batch_size}."
            raise UsageError(message, where="batch_size", remedy="Give 1 or more.")
        sides = self.tile if isinstance(self.tile, tuple | list) else (self.tile, self.tile)
        if self.tile is not None and not (len(sides) == 2 and all(map(_is_tile_side, sides))):
            remedy = f"Give a width, or a width and a height, of {_LEAST_TILE} pixels or more."
            raise UsageError(f"The tile size is {self.tile!r}.", where="--tile", remedy=remedy)

    def tile_size(self, proportion: float) -> tuple[int, int] | None:
        """Width and height. If only the width is given, the height is `proportion` of it."""
        if self.tile is None or isinstance(self.tile, tuple | list):
            return self.tile
        return self.tile, max(round(self.tile * proportion), 1)

    def threshold_or(self, recorded: float | None) -> float:
        return next(one for one in (self.threshold, recorded, DEFAULT_THRESHOLD) if one is not None)


def _is_tile_side(side: object) -> bool:
    return isinstance(side, Integral) and int(side) >= _LEAST_TILE


@dataclass(frozen=True, kw_only=True)
class PredictionRequest:
    """The arguments of `odet.predict`."""

    images: list[Path]
    out: Path | None = None
    settings: DetectionSettings = field(default_factory=DetectionSettings)
    draw: bool = True
    ids_from: Path | None = None

    def __post_init__(self) -> None:
        if self.out and self.out.suffix == ".json":
            remedy = f"Name a folder, and {JSON_FILE} will be written into it."
            raise UsageError("This looks like a file.", where=f"--out {self.out}", remedy=remedy)


@dataclass(frozen=True)
class Predictions:
    """What `odet.predict` has done."""

    file: Path
    """The detections, as COCO JSON."""
    threshold: float
    images: int
    """How many images were read."""
    detections: int
    unreadable: list[Path]
    frames: int = 0
    """How many frames of videos were read."""

    @property
    def pictures(self) -> int:
        """The earlier name of `images`."""
        return self.images


@dataclass(frozen=True, kw_only=True)
class ExportRequest:
    """The arguments of `odet.export`."""

    file_format: ExportFormat = "onnx"
    out: Path | None = None
    images: Sequence[Path] = ()
    batch_size: int | None = None

    def __post_init__(self) -> None:
        if self.file_format not in (formats := get_args(ExportFormat)):
            message = f"There is no format {self.file_format!r}."
            raise UsageError(message, where="format", remedy=f"Choose {' or '.join(formats)}.")
        if self.batch_size is not None and self.batch_size < 1:
            message = f"The batch size is {self.batch_size}."
            raise UsageError(message, where="batch_size", remedy="Give 1 or more.")
        for flag, value in {"--images": self.images, "--batch-size": self.batch_size}.items():
            if value and self.file_format != "onnx":
                message = "Only an ONNX export takes this."
                raise UsageError(message, where=flag, remedy="Leave the flag out.")


def is_video(file: Path) -> bool:
    return file.suffix.lower() in VIDEO_SUFFIXES


def image_files(paths: Sequence[Path], skipped_folder: Path | None = None) -> dict[Path, str]:
    """The files that these paths and patterns name, each with its path from their common parent.

    A folder stands for the images below it.
    """
    if not paths:
        raise UsageError("No image is given.", where="images", remedy="Name files or folders.")
    found: list[Path] = []
    paths = [path for given in paths for path in _matches(given, skipped_folder)]
    for path in paths:
        files = list(_images_below(path, skipped_folder)) if path.is_dir() else [path]
        if not files:
            remedy = "Give images or videos, or a folder of JPEG, PNG or similar files."
            raise UsageError("This folder holds no image.", where=str(path), remedy=remedy)
        found += files
    folders = [_absolute(path if path.is_dir() else path.parent) for path in paths]
    top = os.path.commonpath(folders) if len({one.anchor for one in folders}) == 1 else None

    def name_of(file: Path) -> str:
        """Folders on several of Windows' drives have no parent in common."""
        return file.relative_to(top).as_posix() if top else file.as_posix().replace(":", "", 1)

    # Keyed by name first, so that an image that is given twice counts once.
    by_name = {name_of(_absolute(file)): file for file in found}
    return {file: name for name, file in by_name.items()}


def _matches(path: Path, skipped_folder: Path | None) -> list[Path]:
    """The path itself if it exists, or else the images and videos that it matches as a glob."""
    if os.path.lexists(path):
        return [path]
    if glob.escape(str(path)) == str(path):
        raise UsageError("There is no such file or folder.", where=str(path), remedy=path_remedy())
    matches = [
        file
        for file in sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if (is_image_name(file.name) or is_video(file)) and not file.is_dir()
        if not (skipped_folder and _absolute(file).is_relative_to(_absolute(skipped_folder)))
    ]
    if not matches:
        message = "There is no such file, and no image or video matches it as a pattern."
        raise UsageError(message, where=str(path), remedy=path_remedy())
    return matches


def _images_below(folder: Path, skipped_folder: Path | None) -> Iterator[Path]:
    skipped = skipped_folder and _absolute(skipped_folder)
    for parent, names in walk(folder, skips=lambda inner: _absolute(inner) == skipped):
        yield from (parent / name for name in names if is_image_name(name))


def _absolute(path: Path) -> Path:
    """Unlike `resolve`, it follows no links, so that a linked image keeps its own name."""
    return Path(os.path.normpath(path.absolute()))
