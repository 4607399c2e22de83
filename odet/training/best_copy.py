"""Keep `best.pth` in the run folder a copy of the best checkpoint so far.

It is no link, because a bucket has none, and because a hook that wrote through one would change the
checkpoint itself. On a bucket, the uploader treats it like any other file that has changed.
"""

import filecmp
import os
from pathlib import Path
from typing import Any

from odet.reporting.terminal import say
from odet.storage import mount
from odet.storage.files import written_whole
from odet.storage.result_file import BEST_FILE
from odet.storage.uploader import Signature, signature
from odet.training.folder import RunFolder


class BestCopy:
    """It leaves a file of that name alone if the user, or a hook of the user's, has written it."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._file = folder, folder.local / BEST_FILE
        self._as_left = self._signature() if folder.result().get("best_copy") else None
        self._copied: dict[str, Any] | None = None
        self._is_ours = True

    def claim(self) -> str | None:
        """The result file's `best_copy`: the file's name, for as long as odet keeps that file."""
        if self._is_ours and self._signature() not in (None, self._as_left):
            self._is_ours = False
            say(f"odet did not write {self._folder.path / BEST_FILE}, and leaves it alone.")
        return BEST_FILE if self._is_ours else None

    def follow(self, best: dict[str, Any] | None) -> None:
        """Copy the checkpoint of that entry of the result file. With None, delete the copy."""
        if self.claim() is None:
            return
        if best is None:
            if os.path.lexists(self._file):  # It is of a run or of steps that this one replaces.
                self._folder.workspace.remove(self._folder.path / BEST_FILE)
        elif best != self._copied:
            file = self._folder.local / best["weights"]
            mount.retried(lambda: self._copy(file), self._folder.path / BEST_FILE)
        self._copied, self._as_left = best, self._signature()

    def _copy(self, best: Path) -> None:
        if not (self._file.is_file() and filecmp.cmp(best, self._file, shallow=False)):
            with written_whole(self._file) as partial:
                mount.copy(best, partial)

    def _signature(self) -> Signature | None:
        return signature(self._file) if os.path.lexists(self._file) else None
