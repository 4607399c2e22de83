"""Compare runs: which is best, in which classes, and how their configs differ."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import normpath
from pathlib import Path
from typing import Any, Self

from odet.config.dump import value_text
from odet.config.generations import generation_of_values
from odet.config.keys import KEYS, SPLITS, Keys
from odet.config.sections import ABSENT, Change, Section, compare, lookup, plain
from odet.reporting.run_files import Reading, Run, sign_of

_NOT_COMPARED = ("work_dir", "gpu_ids", "auto_resume", "resume", "launcher")
_DIGITS = 3  # As on the page. Runs that agree in these are tied.


@dataclass(frozen=True)
class Standings:
    """The runs that have one metric in common, the best first. There are at least two."""

    places: list[tuple[Run, Reading]]
    unranked: list[Run]

    @classmethod
    def of(cls, runs: Sequence[Run]) -> Self | None:
        """By the metric that most of them have, and of those the earliest."""
        counts = Counter(metric for run in runs for metric in run.metrics)
        if max(counts.values(), default=0) < 2:
            return None
        [(metric, _)] = counts.most_common(1)
        places = [(run, best) for run in runs if (best := run.best_of(metric))]
        places.sort(key=lambda place: -sign_of(metric) * place[1].value)
        return cls(places, [run for run in runs if metric not in run.metrics])

    @property
    def lead(self) -> float:
        first, second = (round(best.value, _DIGITS) for _, best in self.places[:2])
        return abs(first - second)

    @property
    def has_other_validation(self) -> bool:
        """Whether the runs are known to have been evaluated on different data."""
        runs = [run for run, _ in self.places]
        sizes = {
            (run.analysis["pictures"], sum(one["boxes"] for one in run.analysis["classes"]))
            for run in runs
            if run.analysis
        }
        sources = {_validation_source(run.history.config) for run in runs} - {""}
        # One dataset may have two paths, so the paths count only where the sizes are unknown.
        return len(sizes) > 1 or (len(sources) > 1 and not all(run.analysis for run in runs))


@dataclass(frozen=True)
class ClassRow:
    name: str
    boxes: int
    values: list[float | None]
    """Its AP in each run."""

    @property
    def difference(self) -> float | None:
        """The first run's AP, less the best of the others'."""
        first, others = self.values[0], [one for one in self.values[1:] if one is not None]
        return None if first is None or not others else round(first - max(others), _DIGITS) + 0.0


@dataclass(frozen=True)
class ClassComparison:
    metric: str
    runs: list[Run]
    rows: list[ClassRow]
    """The largest difference first."""

    @classmethod
    def of(cls, runs: Sequence[Run]) -> Self | None:
        """Classes are matched by name. It takes two runs that have an analysis."""
        analysed = [run for run in runs if run.analysis]
        if len(analysed) < 2:
            return None
        tables = [run.class_ap for run in analysed]
        metric = next(name for name in tables[0] if all(name in table for table in tables))
        aps = [table[metric] for table in tables]
        names = dict.fromkeys(name for own in aps for name, ap in own.items() if ap is not None)
        classes = (one for run in reversed(analysed) for one in run.analysis["classes"])
        boxes = {one["name"]: one["boxes"] for one in classes}
        rows = [
            ClassRow(name, boxes.get(name, 0), [own.get(name) for own in aps]) for name in names
        ]
        rows.sort(key=lambda row: (row.difference is None, -abs(row.difference or 0)))
        return cls(metric, analysed, rows)


def _validation_source(config: dict[str, Any]) -> str:
    """The annotations of the validation split, alike in both generations. Empty if unknown."""
    root, found = Section(config), []
    for keys in KEYS.values():
        for dataset in root.walk(keys.dataset("val")):
            files = dataset.get("ann_file") or []
            for file in files if isinstance(files, list | tuple) else [files]:
                found.append(normpath(Path(str(dataset.get("data_root") or ""), str(file))))
            if split := dataset.get("folder_split"):
                found.append(repr(split))
    return "\n".join(found)


def mixes_generations(configs: list[dict[str, Any]]) -> bool:
    return set(map(generation_of_values, configs)) >= set(KEYS)


def config_differences(configs: list[dict[str, Any]]) -> list[tuple[str, list[str]]]:
    """Each key on which the runs disagree, with each run's value."""
    known = [{k: v for k, v in one.items() if k not in _NOT_COMPARED} for one in configs]
    if is_mixed := mixes_generations(configs):
        known = [_with_keys_of_3(one) if generation_of_values(one) == 2 else one for one in known]
    first = next(filter(None, known), {})
    changes = [{one.key: one for one in compare(first, other)} if other else {} for other in known]
    befores = {key: change.before for own in changes for key, change in own.items()}
    rows = [
        (key, [_text_at(key, one, own, before) for one, own in zip(known, changes, strict=True)])
        for key, before in befores.items()
    ]
    return sorted(rows, key=lambda row: _rank_across_generations(row[0])) if is_mixed else rows


def _text_at(key: str, config: dict[str, Any], changes: dict[str, Change], before: Any) -> str:
    """`changes` lead from the first config, whose value is `before`, to this one."""
    if not config:
        return "unknown"
    if key in changes:
        value = changes[key].after
    elif any(_is_within(key, other) or _is_within(other, key) for other in changes):
        value = lookup(config, key.split("."))
    else:
        value = before
    return "unset" if value is ABSENT else value_text(value)


def _is_within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def _common_settings(keys: Keys) -> list[str]:
    """Those that mean the same in both generations, in an order that both share."""
    return [
        *map(keys.dataset, SPLITS),
        *(keys.batch_size, keys.val_batch_size, keys.workers, keys.persistent_workers),
        *(f"{keys.optimizer_builder}.{name}" for name in ("constructor", "paramwise_cfg")),
        *(keys.optimizer, keys.accumulated_steps),
        *(f"{keys.length}.{name}" for name in ("max_epochs", "max_iters")),
        f"{keys.evaluation_schedule}.{keys.evaluation_interval}",
        *(f"{hook}.interval" for hook in (keys.checkpoint, keys.log)),
    ]


def _with_keys_of_3(config: dict[str, Any]) -> dict[str, Any]:
    root = Section(plain(config))
    for old, new in zip(_common_settings(KEYS[2]), _common_settings(KEYS[3]), strict=True):
        if (value := root.get(old)) is not None:
            root.drop(old)
            root.set(new, value)
    return {name: value for name, value in root.values.items() if value != {}}


def _rank_across_generations(key: str) -> int:
    """The model and the common settings are first, and those of one generation are last."""
    if any(_is_within(key, one) for one in ("model", *_common_settings(KEYS[3]))):
        return 0
    own = (name for keys in KEYS.values() for name in keys.own_settings)
    return 2 if any(_is_within(key, name) for name in own) else 1
