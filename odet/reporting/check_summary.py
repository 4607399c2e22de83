"""A check of the data on the terminal."""

from rich.table import Table

from odet.checks.data.report import DataReport
from odet.reporting.terminal import console, show_list, show_outcome


def show_splits(report: DataReport) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("Split")
    table.add_column("Format")
    for title in ("Pictures", "Boxes", "Classes"):
        table.add_column(title, justify="right")
    for subject in report.subjects:
        split, classes = subject.split, sum(map(bool, subject.class_counts.values()))
        counts = (f"{n:,}" for n in (len(subject.pictures), len(subject.instances), classes))
        table.add_row(split.name, split.format, *counts)
    console.print(table)


def show_check(report: DataReport, page: str) -> None:
    show_splits(report)
    console.print(f"\nOpened {len(report.facts):,} pictures.")
    if report.untested:
        show_list("Not tested", report.untested)
    show_outcome(report.findings, report.verdict, page)
