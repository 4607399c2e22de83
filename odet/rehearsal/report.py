"""What a rehearsal found, and how the terminal shows it."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rich.table import Table
from rich.text import Text

from odet.checks.silencing import silenced_text
from odet.config.sections import Change
from odet.diagnostics.findings import SEVERITIES, Finding, Verdict, verdict_of
from odet.project.stack import Stack
from odet.reporting.terminal import (
    VERDICT_STYLES,
    console,
    show_columns,
    show_findings,
    show_list,
    show_outcome,
)

if TYPE_CHECKING:  # They import torch and OpenCV, which would slow `--help` down.
    from odet.checks.model.gpu_memory import MemoryPrediction
    from odet.rehearsal.augmented import AugmentedSample

FORMAT_VERSION = 1
STAGES = ("config", "data", "build", "train", "evaluate", "checkpoint", "resume")
_STYLES = {"passed": "green", "failed": "red", "skipped": "dim"}
_VALUE_WIDTH = 40


@dataclass
class StageResult:
    name: str
    status: Literal["passed", "failed", "skipped"] = "skipped"
    seconds: float = 0.0


@dataclass
class Report:
    """The content of `report.json` and `report.html`. Only the page has the images and curve."""

    strict: bool = False
    stages: list[StageResult] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    silenced: list[Finding] = field(default_factory=list)
    """Findings that the user has accepted. They have no part in the verdict."""
    images: list["AugmentedSample"] = field(default_factory=list, repr=False)
    learning_rates: list[tuple[int, float]] = field(default_factory=list, repr=False)
    """The real run's learning rate at some of its steps, which count from 0."""
    steps_per_epoch: int | None = None
    """None for an iteration-based run."""
    gpu_memory: "MemoryPrediction | None" = field(default=None, repr=False)
    stack: Stack = field(default_factory=dict)
    """The frameworks that ran. It is empty if they could not be imported."""
    page: Path | None = None
    """Where `report.html` is."""

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings, strict=self.strict)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "verdict": self.verdict,
            "stack": self.stack,
            "stages": [
                asdict(stage) | {"seconds": round(stage.seconds, 2)} for stage in self.stages
            ],
            "findings": [finding.to_dict() for finding in self.findings],
            "silenced": [finding.to_dict() for finding in self.silenced],
            "changes": [
                {"key": change.key, "from": change.before, "to": change.after}
                for change in self.changes
            ],
            "untested": self.untested,
            **({"gpu_memory": self.gpu_memory.to_dict()} if self.gpu_memory else {}),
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

    @classmethod
    def of(cls, config: str, report: Report, start: float) -> "Outcome":
        """`start` is the `time.perf_counter()` at which it began."""
        return cls(
            config, report.verdict, report.findings, time.perf_counter() - start, report.page
        )


def show_report(report: Report) -> None:
    stages = Table(box=None, pad_edge=False)
    stages.add_column("Stage")
    stages.add_column("Status")
    stages.add_column("Seconds", justify="right")
    for stage in report.stages:
        seconds = "" if stage.status == "skipped" else f"{stage.seconds:.1f}"
        stages.add_row(stage.name, Text(stage.status, _STYLES[stage.status]), seconds)
    console.print()
    console.print(stages)
    if report.verdict != "fail":  # After a fault these would only bury it; the file has them.
        show_list("Changed for the rehearsal", _change_lines(report.changes))
        show_list("Not tested", report.untested)
    if report.gpu_memory and report.gpu_memory.fits(report.gpu_memory.train_gb):
        show_list("Predicted GPU memory", report.gpu_memory.lines())  # Or else a finding says it.
    if report.silenced:
        console.print(f"\n{silenced_text(report.silenced)}", style="dim")
    show_outcome(report.findings, report.verdict, report.page)


def show_outcomes(coming: Iterable[Outcome], count: int) -> list[Outcome]:
    """A line for each as it ends, with the findings that failed it. Then one table."""
    console.print(f"Rehearsing {count} config{'s' * (count > 1)}.", style="bold")
    outcomes: list[Outcome] = []
    try:
        for outcome in coming:
            outcomes.append(outcome)
            _show_outcome(outcome, f"[{len(outcomes)}/{count}]")
    finally:  # After Ctrl-C too.
        header = ["Config", "Verdict", "Seconds", "Errors and warnings", "Report"]
        console.print()
        show_columns(header, map(_row, outcomes))
        counts = Counter(outcome.verdict for outcome in outcomes)
        tally = [f"{counts[name]} {name}" for name in VERDICT_STYLES]
        tally += [f"{count - len(outcomes)} not done"] * (count > len(outcomes))
        console.print(f"\n{', '.join(tally)}", style="bold")
    return outcomes


def _show_outcome(outcome: Outcome, place: str) -> None:
    console.print(Text.assemble(f"{place} {outcome.config}: ", _verdict(outcome)))
    if outcome.verdict == "fail":
        errors = [one for one in outcome.findings if one.severity == "error"]
        show_findings(errors or (one for one in outcome.findings if one.severity == "warning"))
        console.print()


def _verdict(outcome: Outcome) -> Text:
    return Text(outcome.verdict, VERDICT_STYLES[outcome.verdict])


def _row(outcome: Outcome) -> list[str | Text]:
    grave = (
        one.code for level in SEVERITIES[:2] for one in outcome.findings if one.severity == level
    )
    codes = ", ".join(dict.fromkeys(grave)) or "-"
    page = str(outcome.page or "-")
    return [outcome.config, _verdict(outcome), f"{outcome.seconds:.0f}", codes, page]


def _change_lines(changes: list[Change]) -> list[str]:
    """One line for all the changes to settings of one name."""
    by_name = defaultdict(list)
    for change in changes:
        by_name[change.key.rpartition(".")[2]].append(change)
    lines = []
    for first, *others in by_name.values():
        more = f"  (and {len(others)} more)" if others else ""
        lines.append(f"{first.key}: {_brief(first.before)} -> {_brief(first.after)}{more}")
    return lines


def _brief(value: object) -> str:
    text = "unset" if value is None else str(value)
    return text if len(text) <= _VALUE_WIDTH else f"...{text[3 - _VALUE_WIDTH :]}"
