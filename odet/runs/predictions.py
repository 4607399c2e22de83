"""What is asked of `predict`, and what it answers."""

from dataclasses import dataclass
from pathlib import Path

BATCH_SIZE = 4
THRESHOLD = 0.3
"""For weights whose run recorded no better one."""


@dataclass(frozen=True, kw_only=True)
class Request:
    pictures: list[Path]
    out: Path | None = None
    threshold: float | None = None
    batch_size: int = BATCH_SIZE
    draw: bool = True
    ids_from: Path | None = None


@dataclass(frozen=True)
class Predictions:
    file: Path
    """The detections, as COCO JSON."""
    threshold: float
    pictures: int
    detections: int
    unreadable: list[Path]
