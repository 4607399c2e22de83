"""What a rehearsal found."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from odet.config.sections import Change
from odet.findings import Finding, Verdict, verdict_of

FORMAT_VERSION = 1
STAGES = ("config", "data", "build", "train", "evaluate", "checkpoint", "resume")


@dataclass
class Stage:
    name: str
    status: Literal["passed", "failed", "skipped"] = "skipped"
    seconds: float = 0.0


@dataclass
class Report:
    """The content of `report.json`."""

    strict: bool = False
    stages: list[Stage] = field(default_factory=lambda: [Stage(name) for name in STAGES])
    findings: list[Finding] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)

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
            "changes": [
                {"key": change.key, "from": change.before, "to": change.after}
                for change in self.changes
            ],
            "untested": self.untested,
        }
