"""The base class of odet's own hooks, and the metrics that they get."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

PRIORITIES = {
    "HIGHEST": 0,
    "VERY_HIGH": 10,
    "HIGH": 30,
    "ABOVE_NORMAL": 40,
    "NORMAL": 50,
    "BELOW_NORMAL": 60,
    "LOW": 70,
    "VERY_LOW": 90,
    "LOWEST": 100,
}
"""The same in MMCV and MMEngine. A hook with a lower number is called first."""

ClassMetrics = dict[str, dict[str, float | None]]
"""Each metric's value for each class. It is None for a class that has no ground truth."""

_kept: ContextVar[ClassMetrics | None] = ContextVar("class metrics", default=None)


@dataclass(frozen=True)
class EvaluationResult:
    """The metrics of one evaluation."""

    values: dict[str, float] = field(default_factory=dict)
    metric: str | None = None
    """The metric that ranks checkpoints. A COCO evaluation has none if nothing was detected."""
    by_class: ClassMetrics = field(default_factory=dict)

    @property
    def main(self) -> float | None:
        return self.values[self.metric] if self.metric else None


def numeric_metrics(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items() if isinstance(value, Real)}


@contextmanager
def keeping_class_metrics() -> Iterator[ClassMetrics]:
    """Collect the per-class metrics of the evaluations that run inside."""
    values: ClassMetrics = {}
    token = _kept.set(values)
    try:
        yield values
    finally:
        _kept.reset(token)


def keep_class_metric(name: str, classes: Iterable[Any], values: Iterable[float | None]) -> None:
    if (kept := _kept.get()) is not None:
        kept[name] = dict(zip(map(str, classes), values, strict=False))


def priority_number(priority: Any) -> int:
    """Of a name, a number, or a member of the framework's enumeration."""
    if isinstance(priority, str):
        return PRIORITIES[priority.upper()]
    return getattr(priority, "value", priority)


class EngineHook:
    """A hook of odet's, in either generation. Its stages get the runner and nothing else."""

    priority: int

    def before_run(self, runner: Any) -> None:
        """The weights have been loaded, and the first step is next."""

    def before_train_epoch(self, runner: Any) -> None:
        """Only in an epoch-based run, as is `after_train_epoch`."""

    def before_train_iter(self, runner: Any) -> None:
        pass

    def after_train_iter(self, runner: Any) -> None:
        """The optimizer has stepped, unless this hook comes before MMCV's optimizer hook."""

    def after_train_epoch(self, runner: Any) -> None:
        pass

    def after_run(self, runner: Any) -> None:
        pass

    # The frameworks have no stages for these moments.

    def after_resume(self, runner: Any) -> None:
        """All of the checkpoint's state has been restored."""

    def before_real_step(self, runner: Any) -> None:
        """In a rehearsal: all hooks have prepared the step, and the model will be called."""

    def before_evaluation(self, runner: Any, batches: int) -> None:
        pass

    def after_evaluation_batch(self, runner: Any) -> None:
        pass

    def before_metrics(self, runner: Any, dataset: Any, results: list[Any]) -> None:
        """On rank 0 only. There is one result for each image, in the dataset's order."""

    def after_evaluation(self, runner: Any, metrics: EvaluationResult) -> None:
        """On rank 0 only."""

    def before_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        """On rank 0 only, as is `after_save`. Hooks' state is read after this."""

    def after_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        pass

    def before_delete(self, runner: Any, path: Path) -> None:
        """On rank 0 only. A checkpoint is about to be deleted."""

    def after_replay_saved(self, runner: Any) -> None:
        """On rank 0 only, while the others wait. The run is about to end."""

    # MMCV's runners, and those of users, call these on every hook.

    def _ignore(self, runner: Any) -> None:
        pass

    before_epoch = after_epoch = before_iter = after_iter = _ignore
    before_val_epoch = after_val_epoch = before_val_iter = after_val_iter = _ignore

    def get_triggered_stages(self) -> list[str]:
        """For the list of hooks in the log, which is about the config's."""
        return []
