"""What `odet convert` is asked to do, and what it returns. It is quick to import."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from odet.diagnostics.findings import Finding, UsageError

FORMATS = ("coco", "yolo", "voc")
_SHARES_REMEDY = "Give each split once, with shares that add up to 1 or 100: train=0.8 val=0.2."


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    file_format: str = "coco"
    split: Mapping[str, float] = field(default_factory=dict)
    """Fractions or percentages, by name. Empty to keep the source's splits."""
    seed: int | None = None
    links: bool = False
    skips_errors: bool = False

    def __post_init__(self) -> None:
        if self.file_format not in FORMATS:
            message = f"odet writes no format {self.file_format!r}."
            raise UsageError(message, where="format", remedy=f"Choose from {', '.join(FORMATS)}.")
        if self.seed is not None and not self.split:
            message = "The seed is only used to split the images."
            raise UsageError(message, where="--seed", remedy="Add --split, or leave it out.")
        names = [name.lower() for name in self.split]
        for place, (name, share) in enumerate(self.split.items()):
            is_name = name.replace("-", "_").isidentifier() and name.lower() not in names[:place]
            if not (is_name and share > 0):
                raise bad_share(f"{name}={share:g}")
        total = sum(self.split.values())
        if self.split and not any(math.isclose(total, whole, rel_tol=0.011) for whole in (1, 100)):
            message = f"The shares add up to {total:g}."
            raise UsageError(message, where="--split", remedy=_SHARES_REMEDY)

    @property
    def shares(self) -> dict[str, float]:
        """Each split's share, as a fraction."""
        return {name: share / sum(self.split.values()) for name, share in self.split.items()}


def bad_share(assignment: str) -> UsageError:
    message = f"{assignment} is not a name with a share above 0, or it repeats a name."
    return UsageError(message, where="--split", remedy=_SHARES_REMEDY)


@dataclass(frozen=True)
class Conversion:
    """What `odet.convert` has written."""

    folder: Path
    class_names: list[str]
    images: dict[str, int]
    """The number of images in each split."""
    findings: list[Finding]
    """What the checks found in the source."""
