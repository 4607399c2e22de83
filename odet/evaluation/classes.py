"""The results of `odet test` for each class, and their table in the terminal."""

from collections.abc import Sequence

from odet.data.names import printable
from odet.evaluation.request import ByClass
from odet.reporting.run_files import ClassAp, Record
from odet.reporting.terminal import say, show_columns


def by_class(analysis: Record, class_ap: ClassAp) -> ByClass:
    return {
        one["name"]: {
            "boxes": one["boxes"],
            **{metric: values.get(one["name"]) for metric, values in class_ap.items()},
            "precision": one["precision"],
            "recall": one["recall"],
        }
        for one in analysis["classes"]
    }


def show_classes(classes: ByClass, threshold: float) -> None:
    """A class with neither boxes nor detections is left out."""
    shown = {name: row for name, row in classes.items() if row["boxes"] or row["precision"] == 0}
    if not shown:
        return
    header = ["class", *next(iter(shown.values()))]
    show_columns(
        header, ([printable(name), *_cells([*row.values()])] for name, row in shown.items())
    )
    say(f"Precision and recall are at an IoU of 0.5 and a score of {threshold:g}.", "dim")


def _cells(values: Sequence[float | None]) -> list[str]:
    boxes, *shares = values
    return [f"{boxes:,}", *("-" if share is None else f"{share:.3f}" for share in shares)]
