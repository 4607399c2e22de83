"""What a rehearsal found."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from odet.config.sections import Change
from odet.findings import Finding, Verdict, verdict_of
from odet.reporting.augmented import Augmented

FORMAT_VERSION = 1
STAGES = ("config", "data", "build", "train", "evaluate", "checkpoint", "resume")


@dataclass
class Stage:
    name: str
    status: Literal["passed", "failed", "skipped"] = "skipped"
    seconds: float = 0.0


@dataclass
class Report:
    """The content of `report.json` and `report.html`. Only the page has pictures and rates."""

    strict: bool = False
    stages: list[Stage] = field(default_factory=lambda: [Stage(name) for name in STAGES])
    findings: list[Finding] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    silenced: list[Finding] = field(default_factory=list)
    """Findings that the user has accepted. They have no part in the verdict."""
    pictures: list[Augmented] = field(default_factory=list, repr=False)
    rates: list[tuple[int, float]] = field(default_factory=list, repr=False)
    """The real run's learning rate at some of its steps, which count from 0."""
    steps_per_epoch: int | None = None
    """None for an iteration-based run."""
    page: Path | None = None
    """Where `report.html` is."""

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings, strict=self.strict)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "verdict": self.verdict,
            "stages": [
                asdict(stage) | {"seconds": round(stage.seconds, 2)} for stage in self.stages
            ],
            "findings": [asdict(finding) for finding in self.findings],
            "silenced": [asdict(finding) for finding in self.silenced],
            "changes": [
                {"key": change.key, "from": change.before, "to": change.after}
                for change in self.changes
            ],
            "untested": self.untested,
        }


@dataclass(frozen=True)
class Outcome:
    """One of several rehearsals, in brief."""

    config: str
    verdict: Verdict
    findings: list[Finding]
    seconds: float
    page: Path | None
    """None if the rehearsal left no report."""
