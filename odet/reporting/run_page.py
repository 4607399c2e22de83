"""One page on how a run went, or on several side by side."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from odet.config.comparison import compare
from odet.config.dump import value_text
from odet.config.sections import ABSENT
from odet.reporting.analysis_parts import analysis_parts
from odet.reporting.charts import Chart, Line, Point, chart
from odet.reporting.figures import hue_of
from odet.reporting.pages import render
from odet.reporting.run_files import History, Record, Series

_MOST_POINTS = 300
_MOST_TERMS = 8
_BY_SIZE = re.compile(r".*_[sml](@\d+)?")
_NOT_COMPARED = ("work_dir", "gpu_ids", "auto_resume")


@dataclass(frozen=True)
class Run:
    name: str
    history: History
    result: Record
    analysis: Record

    @property
    def best(self) -> tuple[str, float] | None:
        """The name of the score that ranks it, and the best of that."""
        metric, scores = self.result.get("metric"), self.history.scores
        if metric and (score := self.result["models"].get("best", {}).get("score")) is not None:
            return metric, score
        metric = metric if scores.get(metric or "") else next(filter(scores.get, scores), None)
        choose = min if "loss" in (metric or "") else max
        return (metric, choose(value for _, value in scores[metric])) if metric else None


def run_page(runs: Sequence[Run]) -> str:
    training = _charts(runs, lambda history: history.training)
    terms = [one for name, one in training.items() if "loss" in name and name != "loss"]
    scores = _charts(runs, lambda history: history.scores)
    return render(
        "run.html",
        runs=[(run, hue_of(number)) for number, run in enumerate(runs)],
        training=[training[name] for name in ("loss", "lr") if name in training],
        terms=terms[:_MOST_TERMS],
        scores=[one for name, one in scores.items() if not _BY_SIZE.fullmatch(name)],
        scores_by_size=[one for name, one in scores.items() if _BY_SIZE.fullmatch(name)],
        differences=list(_differences([run.history.config for run in runs])),
        analyses=[(run, analysis_parts(run.analysis, run.result)) for run in runs if run.analysis],
    )


def _charts(runs: Sequence[Run], series_of: Callable[[History], Series]) -> dict[str, Chart]:
    """A chart a quantity, with a line for each run that has it. All share one x axis."""
    in_epochs = all(run.history.steps_per_epoch for run in runs)
    lines: dict[str, list[Line]] = {}
    end = 0.0
    for number, run in enumerate(runs):
        history = run.history
        unit = (in_epochs and history.steps_per_epoch) or 1
        ends = (
            p[-1][0] for series in (history.training, history.scores) for p in series.values() if p
        )
        end = max(end, max(ends, default=0) / unit)
        for name, points in series_of(history).items():
            # COCO scoring gives -1 where no object has that size.
            kept = [(step / unit, value) for step, value in points if value != -1]
            if kept:
                lines.setdefault(name, []).append(Line(_thinned(kept), run.name, hue_of(number)))
    titles, unit_name = {"loss": "Loss", "lr": "Learning rate"}, "Epochs" if in_epochs else "Steps"
    return {
        name: chart(titles.get(name, name), own, end or 1, unit_name) for name, own in lines.items()
    }


def _thinned(points: list[Point]) -> list[Point]:
    size = -(-len(points) // _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), sum(y for _, y in group) / len(group)) for group in groups]


def _differences(configs: list[dict[str, Any]]) -> Iterator[tuple[str, list[str]]]:
    """Each key on which the runs disagree, with each run's value."""
    known = [{k: v for k, v in one.items() if k not in _NOT_COMPARED} for one in configs]
    first = next(filter(None, known), {})
    changes = [{one.key: one for one in compare(first, other)} if other else {} for other in known]
    for key in Counter(key for own in changes for key in own):
        before = next(own[key].before for own in changes if key in own)
        values = (own[key].after if key in own else before for own in changes)
        texts = ("unset" if value is ABSENT else value_text(value) for value in values)
        yield (
            key,
            [text if config else "unknown" for text, config in zip(texts, configs, strict=True)],
        )
