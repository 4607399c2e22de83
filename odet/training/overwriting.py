"""`--overwrite`: replace a folder's run, but only once the new run has a checkpoint of its own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from odet.engine.hooks import EngineHook
from odet.reporting.terminal import say
from odet.storage.files import write_json
from odet.storage.result_file import RESULT_FILE, amend_result, state_entries
from odet.training.folder import RunFolder


class OverwritingHook(EngineHook):
    """Register it on rank 0, before the other hooks that act around a save.

    `begin` writes the new run's config and result file, which until then stay the old run's.
    """

    def __init__(self, folder: RunFolder, stamp: str, begin: Callable[[], None]) -> None:
        self._folder, self._stamp, self._begin = folder, stamp, begin
        self._old_result = folder.result()
        self._has_begun = False
        self._moved_to: Path | None = None

    def before_run(self, runner: Any) -> None:
        amend_result(self._folder.local, **state_entries("running"))  # A program may be polling it.

    def before_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        if not self._has_begun:
            self._restore_result()
            self._moved_to = self._folder.move_away(self._folder.checkpoints(), self._stamp)
            self._has_begun = True
            self._begin()

    def after_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        self._delete_old_run()

    def finish(self, runner: Any) -> None:
        """Call it when the new run has finished, which it may do without saving."""
        self.before_save(runner, Path(), with_optimizer=False, is_best=False)
        self._delete_old_run()

    def keep_old_run(self) -> None:
        """Call it when the new run has failed."""
        if not self._has_begun:
            self._restore_result()
            say("The folder's earlier run is untouched, since this one saved no checkpoint.")
        elif self._moved_to is not None:
            say(f"The folder's earlier run is in {self._moved_to}.")

    def _restore_result(self) -> None:
        if self._old_result:
            write_json(self._folder.local / RESULT_FILE, self._old_result)

    def _delete_old_run(self) -> None:
        if self._moved_to is not None:
            self._folder.workspace.upload(wait=True)  # The new checkpoint must have arrived.
            self._folder.remove_moved(self._moved_to)
            self._moved_to = None
