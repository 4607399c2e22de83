"""Run all checks on the splits of a report."""

import math
import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from odet.checks.data.boxes import check_boxes
from odet.checks.data.classes import check_classes
from odet.checks.data.copies import check_copies
from odet.checks.data.filters import check_filters
from odet.checks.data.masks import check_masks
from odet.checks.data.pictures import check_pictures, check_presence
from odet.checks.data.report import DataReport
from odet.checks.data.subject import Subject
from odet.compat.stack import collector_paused
from odet.data.layouts import read_folder
from odet.data.survey import survey
from odet.findings import SEVERITIES


@dataclass(frozen=True)
class Opening:
    """How to open the pictures."""

    caches: Sequence[Path]
    counting: Callable[[str, int], AbstractContextManager[Callable[[], None]]]
    seconds: float = math.inf


def check_folder(
    source: Path, pictures: Path | None, opening: Opening | None, *, keep_records: bool = False
) -> DataReport:
    with collector_paused():
        splits, problems = read_folder(source, pictures, keep_records=keep_records)
        report = DataReport(str(source), [Subject(split) for split in splits], problems)
        report.problems += check_classes(report.subjects)
        check_splits(report, opening)
    return report


def check_splits(report: DataReport, opening: Opening | None) -> None:
    """Add what the annotations show and, given `opening`, the pictures. The worst goes first."""
    if opening is not None:
        _open_pictures(report, opening)
    for subject in report.subjects:
        report.problems += subject.split.problems
        for check in (check_boxes, check_masks, check_filters, check_presence):
            report.problems += check(subject)
        report.problems += check_pictures(subject, report.facts)
    report.problems += check_copies(report.subjects, report.facts)
    report.problems.sort(key=lambda problem: SEVERITIES.index(problem.finding.severity))


def _open_pictures(report: DataReport, opening: Opening) -> None:
    files = report.files
    if math.isfinite(opening.seconds):  # Then those that are seen should be a fair sample.
        random.Random(0).shuffle(files)
    with opening.counting("pictures", len(files)) as advance:
        report.facts = survey(files, opening.caches, opening.seconds, advance)
