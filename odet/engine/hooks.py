"""The moments that odet's own hooks can see, beyond MMCV's stages."""

from pathlib import Path
from typing import Any

from mmcv.runner import Hook

from odet.engine.scores import Scores


class EngineHook(Hook):
    def after_resume(self, runner: Any) -> None:
        """All of a checkpoint's state is in place."""

    def before_real_step(self, runner: Any) -> None:
        """In a rehearsal: all hooks have prepared the step, and the model will be called."""

    def before_evaluation(self, runner: Any, batches: int) -> None:
        pass

    def after_evaluation_batch(self, runner: Any) -> None:
        pass

    def before_scoring(self, runner: Any, dataset: Any, results: list[Any]) -> None:
        """On rank 0 only. `results` may be changed in place."""

    def after_evaluation(self, runner: Any, scores: Scores) -> None:
        """On rank 0 only."""

    def before_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        """On rank 0 only, as is `after_save`. Hooks' state is read after this."""

    def after_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        pass

    def before_delete(self, runner: Any, path: Path) -> None:
        """On rank 0 only, of a checkpoint."""

    def after_replay_saved(self, runner: Any) -> None:
        """On rank 0 only, while the others wait. The run is about to end."""
