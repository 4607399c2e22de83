"""MMEngine's checkpoint hook made safe, and the hooks that a rehearsal goes without."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

from mmdet.registry import VISBACKENDS
from mmengine import hooks, visualization

from odet.backends.mmdet3.components import Lookup
from odet.config.components import component_class


class SafeCheckpointHook(hooks.CheckpointHook):
    """It saves every rank's state, and deletes a file only after its successor is written."""

    # Users' hooks call `_save_checkpoint` from rank 0 alone, where a collective would hang.
    _is_on_all_ranks = False

    @classmethod
    def adopt(cls, hook: Any) -> Any:
        """Make a hook one of these, in place. A subclass keeps its own methods."""
        own = type(hook)
        bases = (cls,) if own is hooks.CheckpointHook else (own, cls)
        hook.__class__ = type(own.__name__, bases, {"__module__": own.__module__})
        return hook

    def after_train_epoch(self, runner: Any) -> None:
        self._on_all_ranks(super().after_train_epoch, runner)

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        self._on_all_ranks(super().after_train_iter, runner, *args, **kwargs)

    def _on_all_ranks(self, stage: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._is_on_all_ranks = True
        try:
            stage(*args, **kwargs)
        finally:
            self._is_on_all_ranks = False

    def _save_checkpoint(self, runner: Any) -> None:
        together = runner.saving_together() if self._is_on_all_ranks else nullcontext()
        with together, self._deleting_afterwards(runner):
            super()._save_checkpoint(runner)

    def _save_best_checkpoint(self, runner: Any, metrics: dict[str, Any]) -> None:
        # A resumed run's best files are in its own folder, and another run's must not be deleted.
        here = {
            key: str(Path(self.out_dir, Path(file).name))
            for key, file in runner.message_hub.runtime_info.items()
            if key.startswith("best_ckpt")
        }
        self.best_ckpt_path = here.get("best_ckpt")
        names = self.key_indicators if self.save_best else ()
        self.best_ckpt_path_dict = {name: here.get(f"best_ckpt_{name}") for name in names}
        # The regular checkpoint comes after the evaluation, so it need not be saved again.
        settings = patch.multiple(
            self, last_ckpt=None, by_epoch=self.by_epoch and runner.is_after_epoch
        )
        with self._deleting_afterwards(runner), settings:
            super()._save_best_checkpoint(runner, metrics)

    @contextmanager
    def _deleting_afterwards(self, runner: Any) -> Iterator[None]:
        with patch.object(self, "file_backend", files := _Deletions(self.file_backend)):
            yield
        in_use = {str(one) for one in runner.message_hub.runtime_info.values() if type(one) is str}
        for file in files.removed - in_use:
            runner.delete_checkpoint(Path(file))


class _Deletions:
    """A file backend that only notes what is to be removed."""

    def __init__(self, backend: Any) -> None:
        self.join_path, self.removed = backend.join_path, set[str]()

    def isfile(self, file: str) -> bool:
        return os.path.lexists(file)  # In a bucket's mirror, it may be a link.

    def isdir(self, file: str) -> bool:
        return False

    def remove(self, file: str) -> None:
        self.removed.add(str(file))


def why_hook_cannot_be_rehearsed(settings: Mapping[str, Any]) -> str | None:
    if hooks.ProfilerHook in (component_class(settings, "hook") or object).__mro__:
        return "a rehearsal may skip the step that stops it"
    # MMEngine's other backends, and their subclasses, send their records to an outside service.
    local = ("BaseVisBackend", "LocalVisBackend", "TensorboardVisBackend")
    bases = getattr(Lookup(VISBACKENDS).get(str(settings.get("type"))), "__mro__", ())
    of_mmengine = (one for one in bases if one.__module__.startswith(visualization.__name__))
    return (
        "it talks to a service" if any(one.__name__ not in local for one in of_mmengine) else None
    )
