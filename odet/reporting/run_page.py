"""`odet report`: one HTML page on a run, or on several side by side."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from odet.reporting.charts import Chart, Line, chart, thinned, trend_chart
from odet.reporting.colours import class_colours, run_colour
from odet.reporting.comparison import (
    ClassComparison,
    Standings,
    config_differences,
    mixes_generations,
)
from odet.reporting.mistakes import Mistakes
from odet.reporting.pages import render
from odet.reporting.run_files import History, Run, Series, is_of_class, read_run
from odet.storage.files import write_text
from odet.storage.mount import file_for_writing

PAGE_FILE = "report.html"

_MAX_LOSS_TERMS = 8
_BY_OBJECT_SIZE = re.compile(r".*_[sml](@\d+)?")  # Such as bbox_mAP_s and AR_l@1000.


def write_report(paths: Sequence[Path], out: Path | None = None) -> Path:
    """Each path is a run folder or one JSON log. Returns the page's file."""
    short = [path.resolve().name for path in paths]
    names = [
        name if Counter(short)[name] == 1 else str(path)
        for name, path in zip(short, paths, strict=True)
    ]
    page = _page([read_run(path, name) for path, name in zip(paths, names, strict=True)])
    if out is None:
        is_one_folder = len(paths) == 1 and paths[0].is_dir()
        out = paths[0] / PAGE_FILE if is_one_folder else Path(PAGE_FILE)
    with file_for_writing(out) as file:
        write_text(file, page)
    return out


def _page(runs: Sequence[Run]) -> str:
    standings = Standings.of(runs)
    ranked = [*(run for run, _ in standings.places), *standings.unranked] if standings else runs
    main = standings.places[0][1].metric if standings else None
    bests = {run.name: (main and run.best_of(main)) or run.best for run in runs}
    colours = class_colours(one["name"] for run in runs for one in run.analysis.get("classes", ()))

    axis = _TimeAxis(runs)
    training = axis.lines(lambda history: history.training)
    terms = [name for name in training if "loss" in name and name != "loss"][:_MAX_LOSS_TERMS]
    headline = [axis.trend("Loss", training["loss"])] if "loss" in training else []
    headline += [axis.chart("Learning rate", training["lr"])] if "lr" in training else []
    metrics = axis.lines(lambda history: history.metrics)
    for run in runs:
        if (best := bests[run.name]) and best.step is not None:
            point = axis.place(run, best.step), best.value
            metrics[best.metric] = [
                replace(line, marked=point) if line.name == run.name else line
                for line in metrics[best.metric]
            ]
    charts = [axis.chart(name, lines) for name, lines in metrics.items() if lines]
    charts.sort(key=lambda one: not one.rings)
    unmarked = (one.title for one in charts if not one.rings)
    folded = {name for name in unmarked if _BY_OBJECT_SIZE.fullmatch(name) or is_of_class(name)}
    configs = [run.history.config for run in runs]
    return render(
        "run.html",
        runs=runs,
        ranked=ranked,
        bests=bests,
        run_colours=axis.colours,
        colours=colours,
        standings=standings,
        by_class=ClassComparison.of(ranked),
        training=headline,
        terms=[axis.trend(name, training[name]) for name in terms],
        metrics=[one for one in charts if one.title not in folded],
        folded_metrics=[one for one in charts if one.title in folded],
        has_class_metrics=any(map(is_of_class, folded)),
        differences=config_differences(configs),
        mixes_generations=mixes_generations(configs),
        analyses=[
            (run, Mistakes.of(run.analysis, run.class_ap, colours))
            for run in ranked
            if run.analysis
        ],
    )


class _TimeAxis:
    """The x axis that all charts share. It counts epochs if every run does, and otherwise steps."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        self._in_epochs = all(run.history.steps_per_epoch for run in runs)
        self._unit = "Epochs" if self._in_epochs else "Steps"
        ends = (
            self.place(run, points[-1][0])
            for run in runs
            for points in (*run.history.training.values(), *run.history.metrics.values())
            if points
        )
        self._end = max(ends, default=0) or 1
        self.colours = {run.name: run_colour(number) for number, run in enumerate(runs)}

    def place(self, run: Run, step: float) -> float:
        return step / ((self._in_epochs and run.history.steps_per_epoch) or 1)

    def lines(self, series_of: Callable[[History], Series]) -> defaultdict[str, list[Line]]:
        """For each quantity, a line for each run that has it."""
        lines = defaultdict(list)
        for run in self._runs:
            for name, points in series_of(run.history).items():
                # COCO evaluation gives -1 where no object has that size.
                if kept := [(self.place(run, step), y) for step, y in points if y != -1]:
                    lines[name].append(Line(kept, run.name, self.colours[run.name]))
        return lines

    def chart(self, title: str, lines: Sequence[Line]) -> Chart:
        few_points = [replace(line, points=thinned(line.points)) for line in lines]
        return chart(title, few_points, self._end, self._unit)

    def trend(self, title: str, lines: Sequence[Line]) -> Chart:
        return trend_chart(title, lines, self._end, self._unit)
