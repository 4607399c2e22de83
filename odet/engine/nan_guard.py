"""Stop at a loss or a gradient that is not finite, before it reaches the weights.

The failed step is saved as a checkpoint with its batch, so that a debugger can replay it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from odet.diagnostics.findings import OdetError, some_of
from odet.distributed.ranks import from_main, on_any_rank, to_main, wait_for_ranks
from odet.engine.hooks import PRIORITIES, EngineHook
from odet.engine.model import image_names, plain_batch
from odet.engine.state import is_plain
from odet.seeding import seed_everything
from odet.storage.checkpoints import write_checkpoint

OVERFLOWS_IN_A_ROW = 50
"""With a loss scaler, this many non-finite losses in a row are a fault."""

_IMAGES_SHOWN = 16
_CLIPPING_FUNCTIONS = ("clip_grads", "clip_func")  # In MMCV and in MMEngine.
_LOSS_REMEDY = (
    "Look for boxes of no size, a division by zero or log(0), or lower the learning rate."
)
_GRADIENT_REMEDY = "Look for sqrt(0), a norm of zero, or a NaN in torch.where's unused branch."

REPLAY_FOLDER = "replay"
"""A subfolder of the run folder, so that a replay is never taken for an ordinary checkpoint."""
BATCH_FORMAT_VERSION = 1


class NanGuardHook(EngineHook):
    saves_replay = True
    """Whether to save the step that it stops at."""

    def __init__(self, runner: Any, run_folder: Path) -> None:
        """Registers itself with `runner`. Build it before the config's hooks, to run first."""
        self._runner, self._run_folder = runner, run_folder
        self._snapshot = Snapshot(runner.detector)
        self._has_begun = self._has_scaler = self._is_clipped = self._is_loss_unchecked = False
        self._overflows = 0
        self._replay: dict[str, Any] | None = None
        runner.register_hook(self, "HIGHEST")
        runner.register_hook(_WhileAccumulating(), PRIORITIES["ABOVE_NORMAL"] + 1)
        for optimizer in runner.optimizers.values():
            optimizer.register_step_pre_hook(self._before_optimizer_step)

    def before_run(self, runner: Any) -> None:
        for driver, name in product(runner.optimizer_drivers(), _CLIPPING_FUNCTIONS):
            if hasattr(driver, name):  # Clipping spreads one NaN over every gradient.
                setattr(driver, name, partial(self._check_then_clip, getattr(driver, name)))

    def before_train_iter(self, runner: Any) -> None:
        if not self._has_begun:
            self._has_begun, self._has_scaler = True, has_loss_scaler(runner)
        self._replay, runner.replay, self._is_loss_unchecked = runner.replay, None, True
        if self._replay:
            _replay_failed_rank(runner, self._replay)
        if not runner.is_dry_step:
            self._snapshot.take()

    def after_train_iter(self, runner: Any) -> None:
        self.check_loss(runner.outputs)

    def check_loss(self, outputs: dict[str, Any]) -> None:
        """All ranks must call it. Only the first call in a step counts."""
        runner = self._runner
        if runner.is_dry_step or not self._is_loss_unchecked:
            return
        self._is_loss_unchecked = False
        logged = outputs.get("log_vars", {})
        # Logged terms are averaged over the ranks; only the total is this rank's own.
        terms = [name for name, value in logged.items() if "loss" in name and not is_finite(value)]
        total: Any = outputs.get("loss")
        is_sound = getattr(total, "is_known_finite", False) and total._version == 0
        is_own = bool(terms) if total is None else not (is_sound or is_finite(total))
        if not self._on_any_rank(is_own):
            self._overflows = 0
            return
        self._overflows += 1
        if self._has_scaler and self._overflows < OVERFLOWS_IN_A_ROW and not self._replay:
            self._snapshot.restore_buffers()  # The scaler spares the weights, not BN's statistics.
            return
        named = [f"{name} is {float(logged[name])}" for name in terms if name != "loss"]
        streak = f" That is {self._overflows} steps in a row." if self._overflows > 1 else ""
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
            names = (name for name, p in runner.detector.named_parameters() if id(p) in broken)
            # The last layers are listed first, since a NaN flows backwards from where it arose.
            listed = some_of(reversed(list(names)))
            fault = f"Gradients are not finite at step {runner.iter + 1}, for {listed}."
            self._stop(fault if broken else None, _GRADIENT_REMEDY, of_gradients=True)

    def _check_then_clip(
        self, clip: Callable[..., Any], parameters: Iterable[Any], **settings: Any
    ) -> Any:
        self.check_gradients(parameters := list(parameters))
        self._is_clipped = True
        return clip(parameters, **settings)

    def _before_optimizer_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._is_clipped:
            self.check_gradients(p for group in optimizer.param_groups for p in group["params"])
        self._is_clipped = False

    def _on_any_rank(self, flag: bool) -> bool:
        return on_any_rank([flag])[0]

    def _stop(self, own_fault: str | None, remedy: str, *, of_gradients: bool) -> NoReturn:
        runner = self._runner
        self._snapshot.restore()
        reports = to_main((own_fault, image_names(current_batch(runner)) if own_fault else []))
        rank, message = from_main(lambda: _first_failure(reports, of_all=of_gradients))
        if self.saves_replay and not self._replay:
            replay = save_replay(runner, rank, self._run_folder, with_gradients=not of_gradients)
            remedy = f"{remedy} {replay}"
        if runner.rank != rank:
            wait_for_ranks()  # The failed rank never joins this wait, and its error ends it.
        raise OdetError(message, code="non-finite-loss", where="model", remedy=remedy)


class _WhileAccumulating(EngineHook):
    """Checks each backward pass of an accumulation, so that the right batch is named."""

    def after_train_iter(self, runner: Any) -> None:
        if runner.is_accumulating(runner.iter + 1):
            runner.guard.check_gradients(runner.model.parameters())


def _first_failure(reports: list[tuple[str | None, list[str]]], of_all: bool) -> tuple[int, str]:
    """The first rank that failed, and its message.

    With `of_all`, it lists every rank's images, since gradients are averaged over the ranks.
    """
    rank, (fault, images) = next((n, own) for n, own in enumerate(reports) if own[0])
    if of_all:
        images = [name for _, names in reports for name in names]
    listed = f"\nImages: {some_of(images, _IMAGES_SHOWN)}" if images else ""
    return rank, f"{fault}{listed}"


def is_finite(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return bool(value.isfinite().all())
    return not isinstance(value, float) or math.isfinite(value)


def with_non_finite_gradients(parameters: Iterable[torch.Tensor]) -> set[int]:
    """The ids of those parameters. If there are none, this costs only one fused norm."""
    gradients = {
        id(p): grad._values() if grad.is_sparse else grad
        for p in parameters
        if (grad := p.grad) is not None
    }
    if not gradients or is_finite(torch.stack(torch._foreach_norm(list(gradients.values())))):
        return set()
    return {key for key, grad in gradients.items() if not is_finite(grad)}  # A norm can overflow.


def has_loss_scaler(runner: Any) -> bool:
    """Whether a step that overflows is skipped, as it is in half precision."""
    owners = (*runner.optimizer_drivers(), runner.detector)
    held = (value for owner in owners for value in vars(owner).values())
    return any(isinstance(value, torch.amp.GradScaler) and value.is_enabled() for value in held)


def current_batch(runner: Any) -> Any:
    batch = getattr(runner, "data_batch", None)  # A user's own loop may not set it.
    return runner.train_loader.batch_at(runner.iter) if batch is None else batch


def save_replay(runner: Any, rank: int, run_folder: Path, *, with_gradients: bool) -> str:
    """Save the step as `rank` took it, and say how to replay it. All ranks must call it."""
    own = _own_step(runner) if runner.rank == rank else None
    steps = to_main(own)
    name = f"step_{runner.iter + 1}.pth"

    def write() -> str:
        batch, replay = steps[rank] or ({}, {})
        path = Path(runner.work_dir, REPLAY_FOLDER, name)
        try:
            write_checkpoint(batch, path.with_stem(f"{path.stem}_batch"))
            content = runner.content_before_step(with_gradients=with_gradients)
            content["meta"]["odet"]["replay"] = replay
            write_checkpoint(content, path)
            runner.notify("after_replay_saved")
        except Exception as error:  # Reported in the remedy, so as not to hide the NaN.
            return f"The step could not be saved for replay: {error}"
        shown = run_folder / REPLAY_FOLDER / name
        return f"To replay the step, add --resume-from {shown} --pdb. Its batch is beside it."

    with runner.saving_together():
        return from_main(write)


def _own_step(runner: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    batch = current_batch(runner)
    file = {
        "version": BATCH_FORMAT_VERSION,
        "step": runner.iter + 1,
        "rank": runner.rank,
        "pictures": image_names(batch),
        "batch": plain_batch(batch),
    }
    replay = {
        "rank": runner.rank,
        "world_size": runner.world_size,
        "draws": runner.train_loader.draws_at(runner.iter),
        "seed": runner.seed_of("before_train_iter"),
    }
    return file, replay


def _replay_failed_rank(runner: Any, replay: dict[str, Any]) -> None:
    """Give a single process, as a debugger needs, the batch and seed of the rank that failed."""
    if runner.world_size == 1 < replay["world_size"] and hasattr(runner, "data_batch"):
        runner.data_batch.clear()  # In place: the framework's loop holds it too.
        runner.data_batch.update(runner.train_loader.batch_of(replay["draws"]))
        seed_everything(replay["seed"])


class Snapshot:
    """What a forward pass may change: buffers such as BN's statistics, and plain attributes."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        # Listed before the run, which leaves out the large ones that an EMA hook adds.
        self._buffers = [
            (module, name) for module in self._modules for name, _ in module._buffers.items()
        ]
        self._attributes: list[dict[str, Any]] = []
        self._copies: list[tuple[dict[str, Any], str, torch.Tensor, torch.Tensor]] = []

    @torch.no_grad()
    def take(self) -> None:
        self._attributes = [vars(module).copy() for module in self._modules]
        by_type = defaultdict(list)
        for module, name in self._buffers:
            is_there = module.training and name in module._buffers
            if is_there and (buffer := module._buffers[name]) is not None:
                by_type[buffer.dtype].append((module._buffers, name, buffer))
        self._copies = []
        for group in by_type.values():
            copies = torch._foreach_mul([buffer for *_, buffer in group], 1)  # One kernel for all.
            self._copies += [(*entry, copy) for entry, copy in zip(group, copies, strict=True)]

    def restore_buffers(self) -> None:
        for holder, name, buffer, copy in self._copies:
            # Through `data`, or a backward pass still to come would refuse the changed tensor.
            buffer.data = copy.to(buffer.dtype)
            holder[name] = buffer

    def restore(self) -> None:
        self.restore_buffers()
        for module, attributes in zip(self._modules, self._attributes, strict=True):
            vars(module).update({k: value for k, value in attributes.items() if is_plain(value)})
            for name in vars(module).keys() - attributes.keys():
                if is_plain(getattr(type(module), name, None)):  # It began at its class's value.
                    del vars(module)[name]
