"""A check of the data as one self-contained page."""

from odet.checks.data.report import DataReport


def check_page(report: DataReport) -> str:
    return ""
