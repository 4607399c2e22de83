"""A rehearsal's report on the terminal."""

from collections import defaultdict
from pathlib import Path

from rich.table import Table
from rich.text import Text

from odet.checks.silencing import silenced_text
from odet.config.sections import Change
from odet.rehearsal.report import Report
from odet.reporting.terminal import console, show_list, show_outcome

_STYLES = {"passed": "green", "failed": "red", "skipped": "dim"}
_VALUE_WIDTH = 40


def show_report(report: Report, file: Path) -> None:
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
    if report.silenced:
        console.print(f"\n{silenced_text(report.silenced)}", style="dim")
    show_outcome(report.findings, report.verdict, file)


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
