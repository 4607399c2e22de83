"""What a check of the data found."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from odet.checks.data.filters import training_counts
from odet.checks.data.subject import Subject
from odet.data.pictures import Facts
from odet.data.problems import Problem
from odet.findings import Finding, Verdict, verdict_of

FORMAT_VERSION = 1
_SIZE_EDGES = (0, 4, 8, 16, 32, 64, 96, 128, 256, 512, 1024)  # With COCO's 32 and 96.


@dataclass
class DataReport:
    """`to_dict` gives the content of `check.json`."""

    source: str
    subjects: list[Subject] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    facts: dict[str, Facts] = field(default_factory=dict)
    """Of each picture that was opened, by file."""
    untested: list[str] = field(default_factory=list)
    strict: bool = False

    @property
    def findings(self) -> list[Finding]:
        return [problem.finding for problem in self.problems]

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings, strict=self.strict)

    @property
    def files(self) -> list[str]:
        """The pictures that there are to open."""
        opened = (subject for subject in self.subjects if subject.use.opens_pictures)
        return list(dict.fromkeys(p.file for s in opened for p in s.pictures if p.file))

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "source": self.source,
            "verdict": self.verdict,
            "pictures_opened": len(self.facts),
            "splits": [_counts(subject) for subject in self.subjects],
            "findings": [asdict(p.finding) | {"count": p.count} for p in self.problems],
            "untested": self.untested,
        }


def _counts(subject: Subject) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        sides = np.sqrt(subject.boxes[:, 2].clip(0) * subject.boxes[:, 3].clip(0))
    histogram, _ = np.histogram(sides[subject.bounds[:, 0] > 0], (*_SIZE_EDGES, np.inf))
    return {
        "name": subject.split.name,
        "format": subject.split.format,
        "source": subject.split.where,
        "pictures": len(subject.pictures),
        "pictures_without_boxes": sum(not picture.instances for picture in subject.pictures),
        "boxes": len(subject.instances),
        "classes": subject.class_counts,
        "box_sizes": [
            {"from": edge, "boxes": count}
            for edge, count in zip(_SIZE_EDGES, histogram.tolist(), strict=True)
        ],
        "training": training_counts(subject),
    }
