"""Follow a run: its stages, its rate, and the checkpoint to resume from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from odet.cluster.ranks import from_main
from odet.engine.hooks import EngineHook
from odet.engine.scores import Scores
from odet.engine.state import all_groups
from odet.rehearsal.detections import plant_detections
from odet.rehearsal.stages import StageClock
from odet.rehearsal.tour.plan import Schedule


class Witness(EngineHook):
    """Must run after all other hooks."""

    def __init__(self, schedule: Schedule, clock: StageClock, saved: set[Path]) -> None:
        self._schedule, self._clock, self._saved = schedule, clock, saved
        self._stage_before_save = "train"
        self._newest: Path | None = None
        self.on_checkpoint: Callable[[Path], None] | None = None
        """Called once on all ranks, with the first checkpoint. One is made if it is overdue."""
        self.rates: dict[int, float] = {}
        self.result: Any = None
        """The model's own, for one picture."""

    def after_resume(self, runner: Any) -> None:
        self._clock.enter("train")

    def before_train_iter(self, runner: Any) -> None:
        rates = (float(group.get("lr", 0)) for group in all_groups(runner.optimizers.values()))
        self.rates[runner.iter] = max(rates, key=abs)

    def after_train_iter(self, runner: Any) -> None:
        ends_epoch = self._schedule.ends_epoch(runner.iter)
        self._hand_over(runner, is_due=runner.iter >= self._schedule.resume_step and not ends_epoch)

    def after_train_epoch(self, runner: Any) -> None:
        self._hand_over(runner, is_due=True)

    def before_evaluation(self, runner: Any, batches: int) -> None:
        self._clock.enter("evaluate")

    def before_scoring(self, runner: Any, dataset: Any, results: list[Any]) -> None:
        plant_detections(dataset, results)
        self.result = results[0]

    def after_evaluation(self, runner: Any, scores: Scores) -> None:
        self._clock.enter("train")

    def before_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        self._stage_before_save = self._clock.current
        self._clock.enter("checkpoint")

    def after_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        self._saved.add(path)
        if not is_best:
            self._newest = path
        self._clock.enter(self._stage_before_save)

    def _hand_over(self, runner: Any, *, is_due: bool) -> None:
        if (receive := self.on_checkpoint) is None:
            return
        if not from_main(lambda: self._newest):  # Only rank 0 sees the saves.
            if not is_due:
                return
            self.on_checkpoint = None
            with runner.saving_together():
                runner.save_now()
        self.on_checkpoint = None
        if path := from_main(lambda: self._newest):  # Else the user's runner has its own way.
            receive(path)
            self._clock.enter("train")
