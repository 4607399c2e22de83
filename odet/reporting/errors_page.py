"""The page of `odet test`: what one model gets wrong on one split."""

from pathlib import Path

from odet.reporting.colours import class_colours
from odet.reporting.mistakes import Mistakes
from odet.reporting.pages import render
from odet.reporting.run_files import ClassAp, Record
from odet.storage.files import write_text


def write_errors_page(
    file: Path, weights: str, split: str, analysis: Record, class_ap: ClassAp
) -> None:
    colours = class_colours(one["name"] for one in analysis["classes"])
    parts = Mistakes.of(analysis, class_ap, colours)
    values = dict(weights=weights, split=split, analysis=analysis, parts=parts, colours=colours)
    write_text(file, render("errors.html", **values, place=1))
