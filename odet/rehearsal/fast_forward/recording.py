"""The hooks that follow a fast-forwarded run: its stages, its learning rate and its saved state."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from odet.checks.records import StateSummary
from odet.checks.training.resuming import summarise_state
from odet.distributed.ranks import from_main
from odet.engine.hooks import EngineHook, EvaluationResult
from odet.engine.state import all_groups
from odet.rehearsal.collector import FindingCollector
from odet.rehearsal.fast_forward.plan import Schedule


class ScheduleRecorder(EngineHook):
    """Tells the collector which stage the run is in. It must run after all other hooks."""

    def __init__(
        self,
        schedule: Schedule,
        collector: FindingCollector,
        saved_files: set[Path],
        on_first_checkpoint: Callable[[Path], None] | None = None,
    ) -> None:
        """`on_first_checkpoint` is called once, on all ranks. An overdue save is made here."""
        self._schedule, self._collector, self._saved_files = schedule, collector, saved_files
        self._on_first_checkpoint = on_first_checkpoint
        self._stage_before_save = "train"
        self._newest: Path | None = None
        self.learning_rates: dict[int, float] = {}
        self.first_result: Any = None
        """What the model gave for the first image of the last evaluation."""

    def after_resume(self, runner: Any) -> None:
        self._collector.enter("train")

    def before_train_iter(self, runner: Any) -> None:
        rates = (float(group.get("lr", 0)) for group in all_groups(runner.optimizers.values()))
        self.learning_rates[runner.iter] = max(rates, key=abs)

    def after_train_iter(self, runner: Any) -> None:
        is_late = runner.iter >= self._schedule.resume_step
        self._pass_on_checkpoint(runner, is_late and not self._schedule.ends_epoch(runner.iter))

    def after_train_epoch(self, runner: Any) -> None:
        self._pass_on_checkpoint(runner, is_due=True)

    def before_evaluation(self, runner: Any, batches: int) -> None:
        self._collector.enter("evaluate")

    def before_metrics(self, runner: Any, dataset: Any, results: list[Any]) -> None:
        self.first_result = results[0]

    def after_evaluation(self, runner: Any, scores: EvaluationResult) -> None:
        self._collector.enter("train")

    def before_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        self._stage_before_save = self._collector.stage
        self._collector.enter("checkpoint")

    def after_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        self._saved_files.add(path)
        if not is_best:
            self._newest = path
        self._collector.enter(self._stage_before_save)

    def _pass_on_checkpoint(self, runner: Any, is_due: bool) -> None:
        if (receive := self._on_first_checkpoint) is None:
            return
        has_saved = from_main(lambda: self._newest is not None)  # Only rank 0 sees the saves.
        if not (has_saved or is_due):
            return
        self._on_first_checkpoint = None
        if not has_saved:
            with runner.saving_together():
                runner.save_now()
        if path := from_main(lambda: self._newest):  # Otherwise the user's runner has its own way.
            receive(path)
            self._collector.enter("train")


class StateRecorder(EngineHook):
    """Summarises the run's state at its first checkpoint, or as soon as it has resumed."""

    def __init__(self) -> None:
        self.state: StateSummary = {}

    def before_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        if not is_best:
            self.after_resume(runner)

    def after_resume(self, runner: Any) -> None:
        self.state = self.state or summarise_state(runner)
