"""What a rehearsal found, and how the terminal shows it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rich.text import Text

from odet.checks.silencing import silenced_text
from odet.config.sections import Change
from odet.data.problems import DataFinding
from odet.diagnostics.findings import SEVERITIES, Finding, Verdict, counted, verdict_of
from odet.project.stack import Stack
from odet.reporting.advice import Action, Advice
from odet.reporting.terminal import (
    VERDICT_STYLES,
    console,
    show_briefly,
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
_STYLES = {"failed": "red", "skipped": "dim", "passed": "green"}
_HEADLINES: dict[Action, str] = {
    "fix": "Do not queue the job yet.",
    "confirm": "Queue the job once you have confirmed what could not be tested here.",
    "queue": "Queue the job.",
}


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

    @property
    def advice(self) -> Advice:
        """Whether to queue the job."""
        return Advice.on(self.findings, _HEADLINES, strict=self.strict)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "verdict": self.verdict,
            "advice": self.advice.action,
            "stack": self.stack,
            "stages": [
                asdict(stage) | {"seconds": round(stage.seconds, 2)} for stage in self.stages
            ],
            "findings": list(map(_entry, self.findings)),
            "silenced": list(map(_entry, self.silenced)),
            "changes": [
                {"key": change.key, "from": change.before, "to": change.after}
                for change in self.changes
            ],
            "untested": self.untested,
            **({"gpu_memory": self.gpu_memory.to_dict()} if self.gpu_memory else {}),
        }


def _entry(finding: Finding) -> dict[str, Any]:
    return finding.to_full_dict() if isinstance(finding, DataFinding) else finding.to_dict()


@dataclass(frozen=True)
class Outcome:
    """One of several rehearsals, in brief."""

    config: str
    verdict: Verdict
    findings: list[Finding]
    seconds: float
    page: Path | None
    """None if the rehearsal left no report."""


def show_report(report: Report) -> None:
    """Errors and warnings in full, and all else in a line each. The page has the rest."""
    console.print(Text.assemble("\n", _stages_line(report.stages)))
    if report.verdict != "fail":  # After a fault this would only bury it.
        untested, changed = counted(len(report.untested), "part"), len(report.changes)
        line = f"The report lists {untested} not tested, and {counted(changed, 'setting')} changed."
        console.print(line)
    if report.silenced:
        console.print(silenced_text(report.silenced), style="dim")
    if report.gpu_memory and report.gpu_memory.fits(report.gpu_memory.train_gb):
        show_list("Predicted GPU memory", report.gpu_memory.lines())  # Or else a finding says it.
    if notes := [finding for finding in report.findings if finding.severity == "note"]:
        console.print()
        for note in notes:
            show_briefly(note)
    grave = [finding for finding in report.findings if finding.severity != "note"]
    show_outcome(grave, report.verdict, report.page, report.advice)


def _stages_line(stages: list[StageResult]) -> Text:
    names = {status: [one.name for one in stages if one.status == status] for status in _STYLES}
    parts = [
        Text.assemble((f"{status.capitalize()}:", style), f" {', '.join(names[status])}.")
        for status, style in _STYLES.items()
        if names[status]
    ]
    return Text(" ").join([*parts, Text(f"({sum(one.seconds for one in stages):.0f} s)", "dim")])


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
    advice = Advice.on(outcome.findings, _HEADLINES, strict=outcome.verdict == "fail")
    console.print(
        Text.assemble(f"{place} {outcome.config}: ", _verdict(outcome), f". {advice.headline}")
    )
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
