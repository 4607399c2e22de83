"""Lay out a run's analysis: its classes, their confusions, and its worst pictures."""

from collections import Counter
from dataclasses import dataclass, replace

from odet.data.annotations import Instance
from odet.data.matching import NOTHING, RECALLS
from odet.reporting.charts import Chart, Line, chart
from odet.reporting.figures import Figure, draw, hue_of
from odet.reporting.run_files import Record

_MOST_CURVES = 12
_MOST_IN_MATRIX = 20


@dataclass(frozen=True)
class Matrix:
    names: list[str]
    """Of the rows, which are true classes, and of the columns alike. The last is the background."""
    rows: list[list[tuple[int, float]]]
    """Each count, with its share of the row."""
    left_out: int


@dataclass(frozen=True)
class AnalysisParts:
    hues: dict[str, int]
    official: dict[str, dict[str, float | None]]
    """The evaluation's own AP of each class, by the name of their mean."""
    curves: Chart
    matrix: Matrix
    pairs: list[tuple[Figure, Figure]]


def analysis_parts(analysis: Record, result: Record) -> AnalysisParts:
    names = [one["name"] for one in analysis["classes"]]
    hues = {name: hue_of(label) for label, name in enumerate(names)}
    commonest = sorted(analysis["classes"], key=lambda one: -one["boxes"])[:_MOST_CURVES]
    lines = [
        Line([*zip(RECALLS, one["precisions"], strict=True)], one["name"], hues[one["name"]])
        for one in commonest
        if one["boxes"]
    ]
    models = (
        model for model in result.get("models", {}).values() if model["iter"] == analysis["iter"]
    )
    by_class = next((model.get("class_ap") or {} for model in models), {})
    return AnalysisParts(
        hues,
        {name: scores for name, scores in by_class.items() if name.endswith("mAP")},
        chart("Precision", lines, 1, "Recall", counts=False),
        _matrix(names, Counter({(true, found): n for true, found, n in analysis["confusions"]})),
        [_pair(picture, names) for picture in analysis["worst"]],
    )


def _matrix(names: list[str], counts: Counter[tuple[int, int]]) -> Matrix:
    """Of many classes, those with the most mistakes. The others' counts are left out."""
    mistakes: Counter[int] = Counter()
    totals: Counter[int] = Counter()
    for (true, found), count in counts.items():
        totals[true] += count
        mistakes.update(dict.fromkeys({true, found} - {NOTHING}, count * (true != found)))
    shown = [*sorted(label for label, _ in mistakes.most_common(_MOST_IN_MATRIX)), NOTHING]
    rows = [[(counts[t, f], counts[t, f] / (totals[t] or 1)) for f in shown] for t in shown]
    named = [names[label] for label in shown[:-1]]
    return Matrix([*named, "nothing"], rows, len(mistakes) - len(named))


def _pair(picture: Record, names: list[str]) -> tuple[Figure, Figure]:
    def figure(rows: list[list[float]], reason: str) -> Figure:
        instances = [Instance.between(names[int(r[4])], (r[0], r[1], r[2], r[3])) for r in rows]
        wrong = [instance for instance, row in zip(instances, rows, strict=True) if row[5]]
        drawing = draw(size := tuple(picture["size"]), instances, None, doubted=wrong)
        absence = "The picture could not be read"
        return Figure(
            picture["name"], size, drawing, picture["thumbnail"], absence, reason.format(len(wrong))
        )

    found = figure(picture["found"], "Detected: {} wrong")
    return figure(picture["truth"], "Truth: {} missed"), replace(found, name="", size=(0, 0))
