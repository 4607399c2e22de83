"""Read a run of odet or of stock MMDetection, even a live one: its logs, result and analysis."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from odet.diagnostics.findings import UsageError, path_remedy
from odet.reporting.logs import (
    Entry,
    estimate_steps_per_epoch,
    find_logs,
    read_config,
    read_log,
    without_prefix,
)
from odet.storage.files import require_known_version
from odet.storage.mount import retried
from odet.storage.result_file import read_result

ANALYSIS_FILE = "analysis.json"
ANALYSIS_VERSION = 1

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
    last_step: float = 0
    """The last training step that has been logged."""

    def add(self, entry: Entry) -> None:
        series = self.training if entry.is_training else self.metrics
        for name, value in entry.values.items():
            series[name].append((entry.step, value))
        if entry.is_training:
            self.last_step = entry.step

    def forget_from(self, entry: Entry) -> None:
        """Drop that entry and all that follow it. An evaluation follows its training step."""
        for points in self.metrics.values():
            points[:] = [point for point in points if point[0] < entry.step]
        end = entry.step + (not entry.is_training)
        for points in self.training.values():
            points[:] = [point for point in points if point[0] < end]

    def name_of(self, metric: str) -> str:
        """The name here of a metric that the result file gives with its evaluator's prefix."""
        return metric if metric in self.metrics else without_prefix(metric)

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
    def main_metric(self) -> str:
        """The one by which odet has chosen the best model. Empty if there is none."""
        return self.history.name_of(self.result.get("metric") or "")

    @property
    def metrics(self) -> list[str]:
        """The names of those that have a value, with the run's main metric first."""
        names = dict.fromkeys([self.main_metric, *sorted(self.history.metrics, key=is_of_class)])
        return [name for name in names if self.best_of(name)]

    @property
    def best(self) -> Reading | None:
        return next(map(self.best_of, self.metrics), None)

    def best_of(self, metric: str) -> Reading | None:
        saved = self.result.get("models", {}).get("best", {})
        if metric == self.main_metric and saved.get("score") is not None:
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
        evaluated = found[0].items() if found else ()
        return class_ap_of(self.analysis, {self.history.name_of(k): aps for k, aps in evaluated})


def class_ap_of(analysis: Record, evaluated: ClassAp) -> ClassAp:
    """The evaluation's mAP metrics, and then the analysis's own AP50."""
    ap50 = {one["name"]: one["ap50"] for one in analysis["classes"]}
    return {name: aps for name, aps in evaluated.items() if name.endswith("mAP")} | {"AP50": ap50}


def is_of_class(metric: str) -> bool:
    """With `classwise`, MMDetection 3 logs each class's AP under such a name, before the mAP."""
    return metric.endswith("_precision")


def sign_of(metric: str) -> int:
    """1 if more of it is better, and -1 if less is."""
    return -1 if "loss" in metric else 1


def read_run(path: Path, name: str) -> Run:
    """`path` is a run folder or one JSON log."""
    if not path.exists():
        raise UsageError("There is no such file or folder.", where=str(path), remedy=path_remedy())
    is_folder = path.is_dir()
    logs = find_logs(path) if is_folder else [path]
    result, analysis = (read_result(path), read_analysis(path)) if is_folder else ({}, {})
    config = path / result["config"] if result.get("config") else None
    history = retried(lambda: read_history(logs, result.get("progress"), config), path)
    if not (result or history.config or history.training or history.metrics):
        message = "This folder holds no run's log." if is_folder else "This is not a run's log."
        remedy = "Give a run folder, a .log.json file, or MMEngine's vis_data/scalars.json."
        raise UsageError(message, where=str(path), remedy=remedy)
    return Run(name, history, result, analysis)


def read_analysis(folder: Path) -> Record:
    """Empty if the run has no analysis, or is writing it at this moment."""
    with suppress(OSError, ValueError):
        content = json.loads((folder / ANALYSIS_FILE).read_bytes())
        if isinstance(content, dict):
            require_known_version(content, ANALYSIS_VERSION, folder / ANALYSIS_FILE)
            return content if content.get("classes") else {}
    return {}


def read_history(
    files: Sequence[Path], progress: Record | None, saved_config: Path | None = None
) -> History:
    """Join JSON logs, given oldest first. A later log replaces the steps that it repeats."""
    logs = [read_log(file, saved_config) for file in files]
    config = next((log.config for log in reversed(logs) if log.config), None)
    config = config or (read_config(saved_config) if saved_config else {})
    if progress:
        steps_per_epoch = progress["max_epochs"] and progress["max_iters"] / progress["max_epochs"]
    else:
        steps_per_epoch = estimate_steps_per_epoch(logs, config)
    history = History(config, steps_per_epoch)
    for log in logs:
        for number, entry in enumerate(log.entries(steps_per_epoch, history.last_step)):
            # MMEngine appends to the same log when a process trains a second time.
            if number == 0 or (entry.is_training and entry.step <= history.last_step):
                history.forget_from(entry)
            history.add(entry)
    return history
