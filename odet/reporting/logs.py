"""Read the JSON logs of MMCV and of MMEngine, as values at the steps of a whole run."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from odet.config.dump import literal_config
from odet.config.keys import KEYS
from odet.config.sections import lookup

Record = dict[str, Any]

_SCALARS = "scalars.json"
_NOT_PLOTTED = ("epoch", "iter", "step", "memory", "time", "data_time")


@dataclass(frozen=True)
class Entry:
    """What one training step or one evaluation has logged."""

    step: float
    is_training: bool
    values: dict[str, float]

    @classmethod
    def of(cls, step: float, record: Record, *, is_training: bool) -> "Entry":
        values = {
            name: value
            for name, value in record.items()
            if name not in _NOT_PLOTTED and (is_training or name != "lr") and _is_number(value)
        }
        return cls(step, is_training, values)


@dataclass(frozen=True)
class MmcvLog:
    """A `.log.json` file. Its `iter` counts the steps within an epoch."""

    config: dict[str, Any]
    records: list[Record]

    def entries(self, steps_per_epoch: float | None, last_step: float) -> Iterator[Entry]:
        """Only odet's records state their step. An evaluation's `iter` counts its own batches."""
        step = last_step
        for record in self.records:
            is_training = record.get("mode") == "train"
            if "step" in record:
                step = record["step"]
            elif is_training:
                step = (record.get("epoch", 1) - 1) * (steps_per_epoch or 0) + record["iter"]
            elif steps_per_epoch and _setting(self.config, "evaluation.by_epoch") is not False:
                step = record.get("epoch", 1) * steps_per_epoch
            yield Entry.of(step, record, is_training=is_training)

    @staticmethod
    def steps_per_epoch(records: list[Record]) -> float | None:
        steps = (record["iter"] for record in records if record.get("mode") == "train")
        return max(steps, default=1)  # This is too low by less than the log's interval.


@dataclass(frozen=True)
class MmengineLog:
    """A `scalars.json` file. Only a training step has an `iter`, which counts the whole run."""

    config: dict[str, Any]
    records: list[Record]

    def entries(self, steps_per_epoch: float | None, last_step: float) -> Iterator[Entry]:
        """An evaluation's `step` is its epoch by default, and so 0 in an iteration-based run."""
        by_epoch = _setting(self.config, f"{KEYS[3].log}.log_metric_by_epoch") is not False
        earliest = self._first_step(last_step)  # At which the next evaluation can be.
        for record in self.records:
            step = record["step"]
            if "iter" in record:
                earliest = step
                yield Entry.of(step, record, is_training=True)
                continue
            # Without a config, the number itself must tell what it counts.
            if by_epoch and (self.config or step < earliest):
                step = step * steps_per_epoch if steps_per_epoch else self._next_due(earliest)
            if step:  # Otherwise it is of a model that this run has not trained.
                earliest = step + 1
                yield Entry.of(step, record, is_training=False)

    def _first_step(self, last_step: float) -> float:
        """About where this log has taken over from the one before, which ended at `last_step`."""
        first = next((record["step"] for record in self.records if "iter" in record), None)
        if first is None:
            return last_step
        return max(first - _number(self.config, f"{KEYS[3].log}.interval", 10), 1)

    def _next_due(self, earliest: float) -> float:
        """The first step from that one on at which an iteration-based loop evaluates."""
        if not (length := _number(self.config, "train_cfg.max_iters", 0)):
            return earliest
        earliest = max(earliest, _number(self.config, "train_cfg.val_begin", 1))
        changes = _setting(self.config, "train_cfg.dynamic_intervals")
        periods = [(0, _number(self.config, "train_cfg.val_interval", 1000))]
        periods += map(tuple, changes if isinstance(changes, list | tuple) else ())
        ends = [start for start, _ in periods[1:]] + [length]
        for (start, interval), end in zip(periods, ends, strict=True):
            # The loop changes its interval one step before a period starts.
            if (due := math.ceil(max(earliest, start - 1) / interval) * interval) < end - 1:
                break
        return min(due, length)

    @staticmethod
    def steps_per_epoch(records: list[Record]) -> float | None:
        trained = [record for record in records if "iter" in record]
        evaluated = [record["step"] for record in records if "iter" not in record]
        firsts = {one["epoch"]: one["step"] for one in reversed(trained) if one.get("epoch")}
        if len(firsts) > 1:  # Each epoch is first logged after the same number of steps.
            before, last = sorted(firsts)[-2:]
            return (firsts[last] - firsts[before]) / (last - before) or None
        if (trained and not firsts) or (evaluated and not any(evaluated)):
            return None
        if not trained:
            return 1
        return trained[-1]["step"] / max(firsts)  # Too low by less than the log's interval.


Log = MmcvLog | MmengineLog


def find_logs(folder: Path) -> list[Path]:
    """Of a run folder, or of the folder that MMEngine makes in it for one start. Oldest first."""
    started = {file: file.name for file in folder.glob("*.log.json")}
    for pattern in (f"*/vis_data/{_SCALARS}", f"vis_data/{_SCALARS}", _SCALARS):
        started |= {file: file.parent.parent.name for file in folder.glob(pattern)}
    return sorted(started, key=started.__getitem__)


def read_log(file: Path, saved_config: Path | None = None) -> Log:
    """Its content tells its format. `saved_config` takes the place of MMEngine's own copy."""
    records = list(_records(file))
    if any(record.keys() & {"mode", "config"} for record in records):
        texts = [str(record["config"]) for record in records if "config" in record]
        config = literal_config(texts[-1]) if texts else {}
        return MmcvLog(config, [record for record in records if "iter" in record])
    records = [_without_mode(record) for record in records if _is_number(record.get("step"))]
    # Any hook may add scalars of its own, but only the logger's come with the timer's.
    if any("data_time" in record for record in records):
        records = [record for record in records if "data_time" in record]
    config = read_config(saved_config or file.with_name("config.py")) if records else {}
    return MmengineLog(config, _with_short_names(records))


def read_config(file: Path) -> dict[str, Any]:
    """The settings in a saved config, which is not run. Empty if there is no such file."""
    return literal_config(file.read_text("utf-8-sig", "replace")) if file.is_file() else {}


def estimate_steps_per_epoch(logs: Sequence[Log], config: dict[str, Any]) -> float | None:
    """None for an iteration-based run."""
    if not logs or any(_number(config, f"{keys.length}.max_iters", 0) for keys in KEYS.values()):
        return None
    kind = type(logs[-1])
    return kind.steps_per_epoch([one for log in logs if type(log) is kind for one in log.records])


def without_prefix(metric: str) -> str:
    """MMEngine's `coco/bbox_mAP` is MMCV's `bbox_mAP`."""
    return metric.partition("/")[2] or metric


def _records(log: Path) -> Iterator[Record]:
    for line in log.read_bytes().splitlines():
        with suppress(ValueError):  # A live run may be halfway through its last line.
            if isinstance(record := json.loads(line), dict):
                yield record


def _without_mode(record: Record) -> Record:
    """With `log_with_hierarchy`, each name starts with the loop that has logged it."""
    mode = "train/" if "iter" in record else "val/"
    is_nested = all(name.startswith(mode) or name in _NOT_PLOTTED for name in record)
    return {name.removeprefix(mode * is_nested): value for name, value in record.items()}


def _with_short_names(records: list[Record]) -> list[Record]:
    """A metric keeps its prefix only where two evaluators give one name."""
    names = {name for record in records if "iter" not in record for name in record}
    uses = Counter(map(without_prefix, names))
    short = {name: without_prefix(name) for name in names if uses[without_prefix(name)] == 1}
    return [{short.get(name, name): value for name, value in one.items()} for one in records]


def _setting(config: dict[str, Any], key: str) -> Any:
    return lookup(config, key.split("."))


def _number(config: dict[str, Any], key: str, default: float) -> float:
    return value if _is_number(value := _setting(config, key)) and value > 0 else default


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)
