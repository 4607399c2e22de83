"""Compare runs: which is best, in which classes, and how their configs differ."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from odet.config.dump import value_text
from odet.config.sections import ABSENT, compare, lookup
from odet.reporting.run_files import Reading, Run, sign_of

_NOT_COMPARED = ("work_dir", "gpu_ids", "auto_resume")
_VALIDATION_DATA = ("ann_file", "folder_split")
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
        sources = {
            repr([lookup(run.history.config, ["data", "val", key]) for key in _VALIDATION_DATA])
            for run in runs
            if "data" in run.history.config
        }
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


def config_differences(configs: list[dict[str, Any]]) -> Iterator[tuple[str, list[str]]]:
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
