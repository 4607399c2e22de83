"""Save between the config's checkpoints: on SIGTERM, and by the clock."""

import re
import time
from pathlib import Path
from typing import Any

from odet.cluster.ranks import on_any_rank
from odet.cluster.signals import Preempted, sigterm
from odet.engine import state
from odet.engine.hooks import EngineHook

_INTERIM_NAME = "resume_iter_{}.pth"


class InterimSaves(EngineHook):
    """Register it after all hooks that have state. Any later checkpoint replaces its own."""

    def __init__(self, minutes: float | None, checkpoint_names: re.Pattern[str]) -> None:
        self._checkpoint_names = checkpoint_names
        self._seconds = float("inf") if minutes is None else minutes * 60
        self._saved_step: int | None = None

    def before_run(self, runner: Any) -> None:
        self._saved_time = time.monotonic()

    def after_train_iter(self, runner: Any) -> None:
        step = runner.progress.iter
        if state.is_accumulating(runner.hooks, step):
            return
        # Ranks get the signal at different moments, and only rank 0 sees the saves.
        is_due = runner.rank == 0 and time.monotonic() - self._saved_time >= self._seconds
        flags = [sigterm.was_received, is_due, self._saved_step == step]
        stops, is_due, is_saved = on_any_rank(flags, runner.model.output_device)
        if (stops or is_due) and not is_saved:
            with runner.saving_together():
                if runner.rank == 0:
                    runner.save_checkpoint(_folder(runner), _INTERIM_NAME.format(step))
        if stops:
            raise Preempted

    def after_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        folder = Path(_folder(runner))
        # What a hook saves under a name of its own may not be found on resume.
        if is_best or path.parent != folder or not self._checkpoint_names.fullmatch(path.name):
            return
        if with_optimizer:
            self._saved_step, self._saved_time = runner.progress.iter, time.monotonic()
        for interim in folder.glob(_INTERIM_NAME.format("[0-9]*")):
            if interim != path:
                runner.delete_checkpoint(interim)


def _folder(runner: Any) -> str:
    return getattr(runner.checkpoint_hook, "out_dir", None) or runner.work_dir
