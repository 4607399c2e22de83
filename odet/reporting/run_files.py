"""Read a run of odet or of stock MMDetection, even a live one: its logs, result and analysis."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from odet.config.dump import literal_config
from odet.config.sections import lookup
from odet.diagnostics.findings import UsageError, path_remedy
from odet.storage.files import require_known_version
from odet.storage.mount import retried
from odet.storage.result_file import read_result

ANALYSIS_FILE = "analysis.json"
ANALYSIS_VERSION = 1

_NOT_PLOTTED = ("epoch", "iter", "step", "memory", "time", "data_time")

Record = dict[str, Any]
Series = dict[str, list[tuple[float, float]]]
"""For each logged quantity, its pairs of a step and a value."""
ClassAp = dict[str, dict[str, float | None]]
"""For each metric, the AP of each class."""


@dataclass
class History:
    config: dict[str, Any]
    steps_per_epoch: float | None
    """None for an iteration-based run."""
    training: Series = field(default_factory=lambda: defaultdict(list))
    metrics: Series = field(default_factory=lambda: defaultdict(list))

    def add(self, step: float, record: Record) -> None:
        is_training = record.get("mode") == "train"
        series = self.training if is_training else self.metrics
        for name, value in record.items():
            is_plotted = name not in _NOT_PLOTTED and (is_training or name != "lr")
            if is_plotted and isinstance(value, int | float):
                series[name].append((step, value))

    def forget_from(self, step: float) -> None:
        for points in (*self.training.values(), *self.metrics.values()):
            points[:] = [point for point in points if point[0] < step]

    def values_of(self, metric: str) -> list[tuple[float, float]]:
        """Its finite values. COCO evaluation gives -1 where no object has that size."""
        points = self.metrics.get(metric, ())
        return [(step, value) for step, value in points if math.isfinite(value) and value != -1]

    def moment(self, step: float) -> str:
        if self.steps_per_epoch:
            return f"epoch {math.ceil(step / self.steps_per_epoch - 1e-9):,}"
        return f"step {round(step):,}"


@dataclass(frozen=True)
class Reading:
    """The value of a metric at one evaluation."""

    metric: str
    value: float
    step: float | None
    """None for a best model that another run has left."""


@dataclass(frozen=True)
class Run:
    name: str
    history: History
    result: Record
    analysis: Record

    @property
    def metrics(self) -> list[str]:
        """The names of those that have a value, with the run's main metric first."""
        names = dict.fromkeys([self.result.get("metric") or "", *self.history.metrics])
        return [name for name in names if self.best_of(name)]

    @property
    def best(self) -> Reading | None:
        return next(map(self.best_of, self.metrics), None)

    def best_of(self, metric: str) -> Reading | None:
        saved = self.result.get("models", {}).get("best", {})
        if metric == self.result.get("metric") and saved.get("score") is not None:
            return Reading(metric, saved["score"], saved.get("iter"))
        points = self.history.values_of(metric)
        if not points:
            return None
        step, value = max(points, key=lambda point: sign_of(metric) * point[1])
        return Reading(metric, value, step)

    def last_of(self, metric: str) -> Reading | None:
        points = self.history.values_of(metric)
        return Reading(metric, points[-1][1], points[-1][0]) if points else None

    @property
    def non_finite_steps(self) -> list[float]:
        losses = self.history.training.get("loss", ())
        return [step for step, value in losses if not math.isfinite(value)]

    @property
    def class_ap(self) -> ClassAp:
        """Each class's AP in the analysed model. It needs an analysis."""
        models = self.result.get("models", {}).values()
        step = self.analysis["iter"]
        found = [one.get("class_ap") or {} for one in models if one.get("iter") == step]
        return class_ap_of(self.analysis, found[0] if found else {})


def class_ap_of(analysis: Record, evaluated: ClassAp) -> ClassAp:
    """The evaluation's mAP metrics, and then the analysis's own AP50."""
    ap50 = {one["name"]: one["ap50"] for one in analysis["classes"]}
    return {name: aps for name, aps in evaluated.items() if name.endswith("mAP")} | {"AP50": ap50}


def sign_of(metric: str) -> int:
    """1 if more of it is better, and -1 if less is."""
    return -1 if "loss" in metric else 1


def read_run(path: Path, name: str) -> Run:
    """`path` is a run folder or one JSON log."""
    if not path.exists():
        raise UsageError("There is no such file or folder.", where=str(path), remedy=path_remedy())
    is_folder = path.is_dir()
    logs = sorted(path.glob("*.log.json")) if is_folder else [path]
    result, analysis = (read_result(path), read_analysis(path)) if is_folder else ({}, {})
    history = retried(lambda: read_history(logs, result.get("progress")), path)
    if not (result or history.config or history.training or history.metrics):
        message = "This folder holds no run's log." if is_folder else "This is not a run's log."
        raise UsageError(message, where=str(path), remedy="Give a run folder, or a .log.json file.")
    return Run(name, history, result, analysis)


def read_analysis(folder: Path) -> Record:
    """Empty if the run has no analysis, or is writing it at this moment."""
    with suppress(OSError, ValueError):
        content = json.loads((folder / ANALYSIS_FILE).read_bytes())
        if isinstance(content, dict):
            require_known_version(content, ANALYSIS_VERSION, folder / ANALYSIS_FILE)
            return content if content.get("classes") else {}
    return {}


def read_history(logs: Sequence[Path], progress: Record | None) -> History:
    """Join JSON logs, given oldest first. A later log replaces the steps that it repeats."""
    attempts = [list(_records(log)) for log in logs]
    texts = (record["config"] for records in attempts for record in records if "config" in record)
    config = literal_config(str(next(reversed([*texts]), "")))
    attempts = [[record for record in records if "iter" in record] for records in attempts]
    history = History(config, _steps_per_epoch(config, progress, attempts))
    for records in attempts:
        stepped = list(_with_steps(records, history.steps_per_epoch, config))
        if stepped:
            history.forget_from(stepped[0][0])
        for step, record in stepped:
            history.add(step, record)
    return history


def _records(log: Path) -> Iterator[Record]:
    for line in log.read_bytes().splitlines():
        with suppress(ValueError):  # A live run may be halfway through its last line.
            if isinstance(record := json.loads(line), dict):
                yield record


def _steps_per_epoch(
    config: dict[str, Any], progress: Record | None, attempts: list[list[Record]]
) -> float | None:
    if progress:
        return progress["max_epochs"] and progress["max_iters"] / progress["max_epochs"]
    if isinstance(lookup(config, ["runner", "max_iters"]), int):
        return None
    steps = (r["iter"] for records in attempts for r in records if r.get("mode") == "train")
    return max(steps, default=1)  # This is too low by less than the log's interval.


def _with_steps(
    records: list[Record], steps_per_epoch: float | None, config: dict[str, Any]
) -> Iterator[tuple[float, Record]]:
    """Each record with its step in the whole run, which only odet's records state.

    In an evaluation record of stock MMDetection, `iter` counts validation batches and is of no use.
    """
    step = 0.0
    for record in records:
        if "step" in record:
            step = record["step"]
        elif record.get("mode") == "train":
            step = (record.get("epoch", 1) - 1) * (steps_per_epoch or 0) + record["iter"]
        elif steps_per_epoch and lookup(config, ["evaluation", "by_epoch"]) is not False:
            step = record.get("epoch", 1) * steps_per_epoch
        yield step, record
