"""Lines and findings on the terminal. Users' text is never read as markup."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from odet.cluster.launchers import rank
from odet.findings import SEVERITIES, Finding, Verdict, verdict_of

SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold blue"}
VERDICT_STYLES: dict[Verdict, str] = {
    "pass": "bold green",
    "warn": "bold yellow",
    "fail": "bold red",
}

# Long lines are left to the terminal, so that a path can be copied or searched for whole.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
error_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def say(line: str, style: str | None = None) -> None:
    """Print a line once for the whole job."""
    if rank() == 0:
        console.print(line, style=style)


def finding_text(finding: Finding) -> Text:
    label = (f"{finding.severity} [{finding.code}]", SEVERITY_STYLES[finding.severity])
    body = "".join(f"\n  {line}" for line in finding.message.splitlines())
    remedy = f"\n  {finding.remedy}" if finding.remedy else ""
    return Text.assemble(label, " ", (finding.where, "bold"), body, (remedy, "green"))


def show_finding(finding: Finding) -> None:
    # An error may be one rank's alone.
    if finding.severity == "error" or rank() == 0:
        error_console.print(finding_text(finding))


def show_findings(findings: Iterable[Finding]) -> None:
    """The worst goes last, where the eye lands."""
    for finding in sorted(findings, key=lambda finding: -SEVERITIES.index(finding.severity)):
        console.print()
        console.print(finding_text(finding))


def show_outcome(findings: Sequence[Finding], verdict: Verdict, file: object) -> None:
    show_findings(findings)
    why = "" if verdict == verdict_of(findings, strict=False) else ", because of --strict"
    line = (f"Verdict: {verdict}{why}", VERDICT_STYLES[verdict])
    console.print(Text.assemble("\n", line, f"  ({file})"))


def show_list(title: str, lines: Iterable[str]) -> None:
    console.print(f"\n{title}", style="bold")
    for line in lines:
        console.print(f"  {line}")


def show_columns(header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """A table with each row on one line, however narrow the terminal, so that grep can read it."""
    titles = [Text(title, "bold") for title in header]
    table = [titles, *([Text.assemble(cell) for cell in row] for row in rows)]
    widths = [max(cell.cell_len for cell in column) for column in zip(*table, strict=True)]
    for row in table:
        for cell, width in zip(row[:-1], widths, strict=False):
            cell.align("left", width)
        console.print(Text("  ").join(row))


def scores_text(scores: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in scores.items()) or "no detections"
