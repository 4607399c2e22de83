"""Tell the workspace when a run's files are in a state that is fit to publish."""

from pathlib import Path
from typing import Any

from odet.engine.hooks import EngineHook
from odet.runs.result import ResultHook
from odet.runs.workspace import Workspace


class PublishHook(EngineHook):
    """Register it last: by then a stage's saves, and the deletions that they allow, are done."""

    def __init__(self, workspace: Workspace, result: ResultHook) -> None:
        self._workspace, self._result = workspace, result

    def before_run(self, runner: Any) -> None:
        # No checkpoint of this run may reach the bucket beside an earlier run's result.
        self._workspace.publish(wait=True)
        if runner.resumed_from is not None:
            self._workspace.note_checkpoints()  # Resuming tidies up as a save does.

    def before_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        self._workspace.wait_for_room()
        self._workspace.note_checkpoints()

    def after_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        self._workspace.note_checkpoints()

    def after_replay_saved(self, runner: Any) -> None:
        self._workspace.publish(wait=True)  # A platform may kill the job at its first rank's exit.

    def _publish(self, runner: Any) -> None:
        self._result.refresh(runner)
        self._workspace.publish()

    after_resume = after_train_iter = after_train_epoch = _publish
