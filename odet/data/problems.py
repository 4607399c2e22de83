"""Group all faults of one type into one finding, which lists them all and shows the first few."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from msgspec import Struct, structs

from odet.data.annotations import Box, ImageRecord, Instance
from odet.diagnostics.findings import Finding, OdetError, Severity

_MOST_EXAMPLES = 5
_RARE_SHARE = 0.001
_FEW_SHARE = 0.01


class Example(Struct, frozen=True, gc=False):
    """A fault as a check meets it, with the image and the box that a page can draw for it."""

    text: str
    image: ImageRecord | None = None
    instance: Instance | None = None


class Fault(Struct, frozen=True, gc=False):
    """Where to mend one fault. It refers to no record, so a long list keeps no dataset alive."""

    text: str
    file: str | None = None
    """The annotation file."""
    image: str | None = None
    place: Any = None
    """The box's id or line in that file."""
    class_name: str | None = None
    bbox: Box | None = None

    @classmethod
    def of(cls, example: Example, where: str) -> Self:
        """`where` is the annotation file, unless the image has its own."""
        text, image, instance = _one_line(example.text), example.image, example.instance
        if image is None:
            return cls(text)
        box = () if instance is None else (instance.place, instance.class_name, instance.box)
        return cls(text, image.source or where, image.file or image.name, *box)

    def to_dict(self) -> dict[str, Any]:
        bbox = self.bbox and [number if math.isfinite(number) else None for number in self.bbox]
        return structs.asdict(self) | {"bbox": bbox}


@dataclass(frozen=True)
class DataFinding(Finding):
    """A finding that stands for `count` faults of one type."""

    count: int = field(default=1, compare=False)
    examples: Sequence[Example] = field(default=(), compare=False, repr=False)
    """Those that the message has a line for."""
    faults: Sequence[Fault] = field(default=(), compare=False, repr=False)
    among: int | None = field(default=None, compare=False)
    """How many boxes or images the split has, if each fault spoils only its own."""

    @classmethod
    def of(cls, finding: Finding) -> Self:
        return finding if isinstance(finding, cls) else cls(**finding.to_dict())

    @property
    def spoils_few_records(self) -> bool:
        return self.among is not None and self.count <= max(self.among * _FEW_SHARE, 1) < self.among

    def to_full_dict(self) -> dict[str, Any]:
        faults = [fault.to_dict() for fault in self.faults]
        return self.to_dict() | {"count": self.count, "faults": faults}


@dataclass(frozen=True)
class FaultType:
    code: str
    severity: Severity
    title: str
    """What is counted, in the plural."""
    remedy: str

    def at(self, severity: Severity) -> Self:
        return replace(self, severity=severity)

    def unless_rare(self, count: int, total: int) -> Self:
        """A fault that spoils only its own record is just a note while few records have it."""
        return self.at("note") if count < total * _RARE_SHARE else self

    def findings(
        self, where: str, examples: Iterable[Example], among: int | None = None
    ) -> list[DataFinding]:
        """One finding, or none if there is no example."""
        every = list(examples)
        if not every:
            return []
        faults, shown = [Fault.of(example, where) for example in every], every[:_MOST_EXAMPLES]
        for example in shown:
            if example.image:  # A finding lives as long as the run does.
                example.image.release_file_content()
        lines = [f"{self.title}: {len(faults):,}.", *(one.text for one in faults[:_MOST_EXAMPLES])]
        if rest := len(faults) - len(shown):
            lines.append(f"and {rest:,} more, which `odet check` lists in check.json")
        finding = DataFinding(self.code, self.severity, where, "\n  ".join(lines), self.remedy)
        return [replace(finding, count=len(faults), examples=shown, faults=faults, among=among)]


class FaultTally:
    """The faults that a reader meets. It goes on reading, so that all are reported at once."""

    def __init__(self) -> None:
        self._examples: defaultdict[FaultType, list[Example]] = defaultdict(list)

    def add(self, fault: FaultType, text: str, image: ImageRecord | None = None) -> None:
        self._examples[fault].append(Example(text, image))

    def merge(self, other: Self) -> None:
        for fault, examples in other._examples.items():
            self._examples[fault] += examples

    def problems(self, where: str) -> list[DataFinding]:
        by_type = self._examples.items()
        return [found for fault, examples in by_type for found in fault.findings(where, examples)]


def broken_file(error: OdetError, where: str) -> DataFinding:
    """The finding for a split whose one annotation file cannot be read."""
    return DataFinding(
        BROKEN_FILE.code, "error", where, error.finding.message, error.finding.remedy
    )


def _one_line(text: str, longest: int = 400) -> str:
    """Text from a user's file, with its control characters escaped for the terminal."""
    shown = text[:longest]
    if not shown.isprintable():
        shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in shown)
    return shown + "..." * (len(text) > longest)


# The faults that several formats share. `odet.checks.data.annotations` declares their codes.
GUESSED_CLASSES = FaultType(
    "guessed-classes",
    "note",
    "Places where the class of a box had to be inferred",
    "Look at the boxes on the page of `odet check`. To be certain, label each with its class's "
    "name.",
)
BROKEN_FILE = FaultType(
    "broken-annotations/file",
    "error",
    "Annotation files that cannot be read",
    "Correct each at the place that is named, or export it again.",
)
MISSING_FILE = FaultType(
    "missing-annotations/listed-file",
    "error",
    "Listed names with no annotation file",
    "Restore the files, or take the names off the list.",
)
BAD_RECORD = FaultType(
    "bad-record/unreadable",
    "error",
    "Records that cannot be read",
    "Complete or correct each record, or delete it.",
)
SHARED_CLASS_NAME = FaultType(
    "duplicate-class",
    "note",
    "Names that several categories share, and that are read as one class",
    "Rename them if they are different classes. Without odet, MMDetection would shift the labels.",
)
NO_AREA = FaultType(
    "unsupported-shape/point-or-line",
    "warning",
    "Points, lines and other shapes that enclose no area, and are left out",
    "Draw an object as a rectangle, polygon or circle.",
)
ROTATED = FaultType(
    "unsupported-shape/rotated",
    "warning",
    "Rotated boxes, which are read without their rotation",
    "Export them as polygons, or draw them upright.",
)
