"""A rehearsal's report as one self-contained page, with images as the model sees them."""

from collections import Counter

from odet.rehearsal.augmented import figure_of
from odet.rehearsal.report import Report
from odet.reporting.advice import weightiest_first
from odet.reporting.charts import learning_rate_curve
from odet.reporting.colours import class_colours
from odet.reporting.pages import render


def report_page(report: Report, name: str) -> str:
    findings = weightiest_first(report.findings)
    shown = [name for sample in report.images for name in sample.class_names]
    known = [name for sample in report.images for name in sample.dataset_classes]
    return render(
        "report.html",
        name=name,
        report=report,
        findings=findings,
        silenced=weightiest_first(report.silenced),
        severities=Counter(finding.severity for finding in findings).items(),
        figures=list(map(figure_of, report.images)),
        colours=class_colours(shown) | class_colours(known),
        curve=learning_rate_curve(report.learning_rates, report.steps_per_epoch)
        if report.learning_rates
        else None,
    )
