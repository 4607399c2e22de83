"""Lay out `analysis.json`: the weakest classes, the confusions, and the worst images."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from odet.data.annotations import Instance
from odet.data.detections import NOTHING, RECALLS
from odet.reporting.charts import Chart, Line, chart
from odet.reporting.figures import Figure, draw
from odet.reporting.run_files import ClassAp, Record

_MAX_CLASS_CURVES = 8
_MAX_MATRIX_CLASSES = 20

_Counts = Counter[tuple[int, int]]
"""By true and predicted label."""


@dataclass(frozen=True)
class Confusion:
    """Objects of one class that were detected as another."""

    true: str
    predicted: str
    count: int
    share: float
    """Of the true class's boxes."""


@dataclass(frozen=True)
class ConfusionMatrix:
    names: list[str]
    """The names of both the rows, which are the true classes, and the columns."""
    rows: list[list[tuple[int, float]]]
    """Each count, with its share of the row."""
    left_out: int
    """How many classes with boxes or detections are not shown."""


@dataclass(frozen=True)
class Mistakes:
    class_ap: ClassAp
    """The first metric orders the classes."""
    classes: list[Record]
    """Those with boxes, the weakest first."""
    without_boxes: list[str]
    curves: Chart
    confusions: list[Confusion]
    """The commonest first."""
    missed: int
    spurious: int
    """Detections on no object, or on one that was found already."""
    matrix: ConfusionMatrix
    worst_images: list[tuple[Figure, Figure]]
    """Each with its ground truth, and with its detections."""

    @classmethod
    def of(cls, analysis: Record, class_ap: ClassAp, colours: Mapping[str, str]) -> Self:
        classes = analysis["classes"]
        names, aps = [one["name"] for one in classes], next(iter(class_ap.values()))
        with_boxes = [one for one in classes if one["boxes"]]
        commonest = sorted(with_boxes, key=lambda one: -one["boxes"])
        # Among many classes some share a colour, and their curves could not be told apart.
        by_colour = {colours[one["name"]]: one for one in reversed(commonest)}
        distinct = [one for one in commonest if by_colour[colours[one["name"]]] is one]
        lines = [
            Line([*zip(RECALLS, one["precisions"], strict=True)], one["name"], colours[one["name"]])
            for one in distinct[:_MAX_CLASS_CURVES]
        ]
        counts = Counter({(true, found): n for true, found, n in analysis["confusions"]})
        return cls(
            class_ap,
            sorted(commonest, key=lambda one: aps.get(one["name"]) or 0),
            [one["name"] for one in classes if not one["boxes"]],
            chart("Precision", lines, 1, "Recall", whole_ticks=False),
            [
                Confusion(names[true], names[found], count, count / classes[true]["boxes"])
                for (true, found), count in _between_classes(counts)
            ],
            sum(count for (_, found), count in counts.items() if found == NOTHING),
            sum(count for (true, _), count in counts.items() if true == NOTHING),
            _confusion_matrix(names, counts),
            [_truth_and_detections(image, names) for image in analysis["worst"]],
        )


def _between_classes(counts: _Counts) -> list[tuple[tuple[int, int], int]]:
    pairs = counts.most_common()
    return [(pair, count) for pair, count in pairs if NOTHING not in pair and pair[0] != pair[1]]


def _confusion_matrix(names: list[str], counts: _Counts) -> ConfusionMatrix:
    """Of many classes, it has both sides of the commonest confusions, next to each other.

    Misses and spurious detections come second, since they are far more and name no second class.
    """
    totals: Counter[int] = Counter()
    for (true, _), count in counts.items():
        totals[true] += count
    confused = (label for pair, _ in _between_classes(counts) for label in pair)
    mistaken = (label for pair, _ in counts.most_common() if NOTHING in pair for label in pair)
    labels = [one for one in dict.fromkeys([*confused, *mistaken, *totals]) if one != NOTHING]
    chosen = labels[:_MAX_MATRIX_CLASSES] if labels[_MAX_MATRIX_CLASSES:] else sorted(labels)
    shown = [*chosen, NOTHING]
    rows = [[(counts[t, f], counts[t, f] / (totals[t] or 1)) for f in shown] for t in shown]
    named = [*(names[label] for label in chosen), "background"]
    return ConfusionMatrix(named, rows, len(labels) - len(chosen))


def _truth_and_detections(image: Record, names: list[str]) -> tuple[Figure, Figure]:
    """An analysis from an earlier release has neither `scores` nor `crowds`."""
    size = tuple(image["size"])

    def instances(rows: list[list[float]], *, crowd: bool = False) -> list[Instance]:
        """A row has four corners, a label, and whether the box is a mistake."""
        return [
            Instance.between(names[int(row[4])], (row[0], row[1], row[2], row[3]), crowd=crowd)
            for row in rows
        ]

    def figure(rows: list[list[float]], scores: list[float], reason: str) -> Figure:
        boxes, crowds = instances(rows), instances(image.get("crowds", []), crowd=True)
        wrong = [box for box, row in zip(boxes, rows, strict=True) if row[5]]
        drawing = draw(size, boxes + crowds, None, mistakes=wrong, scores=scores)
        absence, reason = "The image could not be read", reason.format(len(wrong), len(boxes))
        return Figure(image["name"], size, drawing, image["thumbnail"], absence, reason)

    truth = figure(image["truth"], [], "Ground truth: {} of {} missed")
    found = figure(image["found"], image.get("scores", []), "Detections: {} of {} wrong")
    return truth, replace(found, name="", size=(0, 0))
