"""Stop at a loss or a gradient that is not finite, before it reaches the weights."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from mmcv.runner import Hook, Priority

from odet.cluster.ranks import from_main, meet, on_any_rank, to_main
from odet.engine.batches import picture_names
from odet.engine.finiteness import has_loss_scaler, is_finite, with_non_finite_gradients
from odet.engine.hooks import EngineHook
from odet.engine.replay import current_batch, save_replay, take_ranks_place
from odet.engine.snapshot import Snapshot
from odet.engine.state import is_accumulating
from odet.findings import OdetError, some_of

OVERFLOWS_IN_A_ROW = 50
"""With a loss scaler, this many non-finite losses in a row are a fault."""

_PICTURES_SHOWN = 16
_LOSS_REMEDY = "Look for boxes of no size, a division by zero or log(0), or lower the rate."
_GRADIENT_REMEDY = "Look for sqrt(0), a norm of zero, or a NaN in torch.where's unused branch."


class Guard(EngineHook):
    saves_replay = True
    """Whether to save the step that it stops at."""

    def __init__(self, runner: Any, run_folder: Path) -> None:
        """Register itself with `runner`, before the config's hooks, so as to come first."""
        self._runner, self._run_folder = runner, run_folder
        self._snapshot = Snapshot(runner.model.module)
        self._has_begun = self._has_scaler = self._is_clipped = False
        self._overflows = 0
        self._replay: dict[str, Any] | None = None
        runner.register_hook(self, Priority.HIGHEST)
        runner.register_hook(_WhileAccumulating(), Priority.ABOVE_NORMAL.value + 1)
        for optimizer in runner.optimizers.values():
            optimizer.register_step_pre_hook(self._before_optimizer_step)

    def before_run(self, runner: Any) -> None:
        for hook in runner.hooks:
            if hasattr(hook, "clip_grads"):  # Clipping spreads one NaN over every gradient.
                hook.clip_grads = partial(self._check_then_clip, hook.clip_grads)

    def before_train_iter(self, runner: Any) -> None:
        if not self._has_begun:
            self._has_begun, self._has_scaler = True, has_loss_scaler(runner)
        self._replay, runner.replay = runner.replay, None
        if self._replay:
            take_ranks_place(runner, self._replay)
        if not runner.is_dry_step:
            self._snapshot.take()

    def after_train_iter(self, runner: Any) -> None:
        if runner.is_dry_step:
            return
        logged = runner.outputs.get("log_vars", {})
        # Logged terms are averaged over the ranks; only the total is this rank's own.
        terms = [name for name, value in logged.items() if "loss" in name and not is_finite(value)]
        total = runner.outputs.get("loss")
        is_own = bool(terms) if total is None else not is_finite(total)
        if not self._on_any_rank(is_own):
            self._overflows = 0
            return
        self._overflows += 1
        if self._has_scaler and self._overflows < OVERFLOWS_IN_A_ROW and not self._replay:
            self._snapshot.restore_buffers()  # The scaler spares the weights, not BN's statistics.
            return
        named = [f"{name} is {float(logged[name])}" for name in terms if name != "loss"]
        streak = f" It has been so for {self._overflows} steps." if self._overflows > 1 else ""
        fault = f"The loss is not finite at step {runner.iter + 1}"
        fault += f": {', '.join(named)}.{streak}" if named else f".{streak}"
        self._stop(fault if is_own else None, _LOSS_REMEDY, of_gradients=False)

    def check_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        """All ranks must call it. A loss scaler makes this check itself, and skips the step."""
        runner = self._runner
        if self._has_scaler or runner.is_dry_step or not self._has_begun:
            return
        broken = with_non_finite_gradients(parameters)
        if self._on_any_rank(bool(broken)):
            names = (name for name, p in runner.model.module.named_parameters() if id(p) in broken)
            # Last first: a NaN flows back from where it arose.
            listed = some_of(reversed(list(names)))
            fault = f"Gradients are not finite at step {runner.iter + 1}, for {listed}."
            self._stop(fault if broken else None, _GRADIENT_REMEDY, of_gradients=True)

    def _check_then_clip(self, clip: Callable[..., Any], parameters: Iterable[Any]) -> Any:
        self.check_gradients(parameters := list(parameters))
        self._is_clipped = True
        return clip(parameters)

    def _before_optimizer_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._is_clipped:
            self.check_gradients(p for group in optimizer.param_groups for p in group["params"])
        self._is_clipped = False

    def _on_any_rank(self, flag: bool) -> bool:
        return on_any_rank([flag], self._runner.model.output_device)[0]

    def _stop(self, own_fault: str | None, remedy: str, *, of_gradients: bool) -> NoReturn:
        runner = self._runner
        self._snapshot.restore()
        accounts = to_main((own_fault, picture_names(current_batch(runner)) if own_fault else []))
        rank, message = from_main(lambda: _first_account(accounts, of_all=of_gradients))
        if self.saves_replay and not self._replay:
            replay = save_replay(runner, rank, self._run_folder, with_gradients=not of_gradients)
            remedy = f"{remedy} {replay}"
        if runner.rank != rank:
            meet()  # That rank never comes, and its error ends the wait.
        raise OdetError(message, code="non-finite-loss", where="model", remedy=remedy)


class _WhileAccumulating(Hook):
    """Checks after each backward pass, or the blame would fall on the last batch of several."""

    def after_train_iter(self, runner: Any) -> None:
        if is_accumulating(runner.hooks, runner.iter + 1):
            runner.guard.check_gradients(runner.model.parameters())


def _first_account(accounts: list[tuple[str | None, list[str]]], of_all: bool) -> tuple[int, str]:
    """Gradients are averaged over the ranks, so any rank's pictures may have spoilt them."""
    rank, (fault, pictures) = next((n, own) for n, own in enumerate(accounts) if own[0])
    if of_all:
        pictures = [name for _, names in accounts for name in names]
    listed = f"\nPictures: {some_of(pictures, _PICTURES_SHOWN)}" if pictures else ""
    return rank, f"{fault}{listed}"
