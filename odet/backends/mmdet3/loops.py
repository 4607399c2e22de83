"""Let odet stand between MMEngine's training loop and its runner, and leave the loop as it is."""

from collections.abc import Iterator
from itertools import repeat
from types import SimpleNamespace
from typing import Any

from odet.diagnostics.user_code import is_user_function


class _RunnerOfLoop:
    """The runner as the loop sees it. Its model is odet's, and odet's hook evaluates."""

    def __init__(self, runner: Any, val_loop: Any) -> None:
        vars(self).update(_runner=runner, model=_ModelOfLoop(runner), val_loop=val_loop)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._runner, name, value)


class _ModelOfLoop:
    def __init__(self, runner: Any) -> None:
        self._runner = runner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner.model, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._runner.model(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._runner.model)  # A loop of the user's may ask whether it is a wrapper.

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._runner.guarded_step(*args, **kwargs)


def attach(runner: Any) -> None:
    """Call it once the runner has its evaluation hook, if it gets one."""
    loop, evaluation, val_loop = runner.train_loop, runner.evaluation_hook, None
    has_own_run = is_user_function(type(loop).run)
    if evaluation is not None and has_own_run:
        evaluation.is_scheduled = False
        val_loop = SimpleNamespace(**vars(runner.val_loop), run=runner.evaluate_for_loop)
    loop._runner = _RunnerOfLoop(runner, val_loop)
    if not runner.by_epoch:
        _fetch_from_the_current_step(loop, has_own_run=has_own_run)


def _fetch_from_the_current_step(loop: Any, *, has_own_run: bool) -> None:
    """A resumed loop would load and drop every batch before its step."""
    batches: Iterator[Any] = iter(loop.dataloader)
    if has_own_run:
        loop.dataloader_iterator = batches
        return
    loop.dataloader_iterator = repeat(None)
    loop.run_iter = lambda _: type(loop).run_iter(loop, next(batches))
