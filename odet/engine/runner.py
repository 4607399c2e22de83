"""What odet adds to a framework's runner: whole checkpoints, and exact resuming.

The loops stay the framework's, or those of the user's own classes. Everything here happens around
their calls to hooks.
"""

import logging
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from odet.checks.records import ClassTransfer
from odet.diagnostics.findings import OdetError, some_of
from odet.distributed.ranks import wait_for_ranks
from odet.engine import state
from odet.engine.hooks import EngineHook, priority_number
from odet.engine.loader import Loader
from odet.engine.model import ModelWrapper
from odet.engine.nan_guard import NanGuardHook
from odet.engine.state import RankState, gather_differences
from odet.project.stack import running_stack
from odet.seeding import derive_seed, seed_everything
from odet.storage.checkpoints import (
    FORMAT_VERSION,
    Checkpoint,
    Progress,
    load_all_weights,
    load_weights,
    write_checkpoint,
)

# After evaluation (70), so that a checkpoint holds its own metric, and before the loggers (90).
CHECKPOINT_PRIORITY = 80
_SEEDED_STAGES = ("before_train_epoch", "before_train_iter", "after_train_epoch")


class _Stopped(BaseException):
    """Leaves the framework's loop, which has no way to end at any step."""


class Runner:
    """Each backend derives a class from this one and from its framework's runner."""

    # The framework's runner has these, or the backend supplies them.
    model: Any
    """The model as the user's hooks expect it, which may be a wrapper."""
    wrapped_model: ModelWrapper
    """The model as odet calls it."""
    hooks: list[Any]
    meta: dict[str, Any]
    outputs: dict[str, Any]
    """The last step's `loss`, and its terms as `log_vars`."""
    logger: logging.Logger
    work_dir: str
    timestamp: str
    rank: int
    world_size: int
    by_epoch: bool
    epoch: int
    iter: int
    inner_iter: int
    max_epochs: int
    max_iters: int
    _hooks: list[Any]
    _epoch: int
    _iter: int
    _inner_iter: int
    _max_iters: int

    evaluation_hook: Any = None
    checkpoint_hook: Any = None
    optimizer_hook: Any = None
    resumed_from: str | None = None
    class_transfer: ClassTransfer | None = None
    """What was carried over from `load_from`, if its classes are not those of this run."""
    is_mirrored = False
    """Whether `work_dir` is the local mirror of a folder on a bucket."""
    guard: NanGuardHook
    is_dry_step = False
    """Set while a rehearsal repeats an earlier result. The NaN guard skips such a step."""
    heeds_metrics = True
    """Whether a metric may stop the run. A rehearsal clears this, since its own mean nothing."""
    stop_reason: str | None = None
    """Once it is set, the run takes no further step."""
    replay: dict[str, Any] | None = None
    """What the NaN guard recorded of the next step, if the run was resumed to replay it."""

    _stage = ""
    _opened: Checkpoint | None = None
    _resuming: Checkpoint | None = None
    _rank_states: Sequence[RankState] = ()
    _skipped_steps = 0
    """How much of this epoch was done before a resume."""

    def prepare(
        self, loaders: dict[str, Loader], seed: int, settings: dict[str, str], source: str | None
    ) -> None:
        """`loaders` is keyed by phase. `source` is the checkpoint that the config resumes from."""
        self.train_loader, self.loaders, self._run_seed = loaders["train"], loaders, seed
        for phase, loader in loaders.items():
            loader.batch_source = partial(self.fetch_batches, phase)
        self.settings, self._started_from = settings, source
        self.stack = running_stack()  # Now, because the files may be edited while the run goes on.
        self._attributes = state.ModuleAttributes(self.detector)
        self._optimizers_as_built = {
            name: state.group_settings(optimizer) for name, optimizer in self.optimizers.items()
        }

    @property
    def detector(self) -> Any:
        """The model without any wrapper."""
        return self.wrapped_model.module

    # What each backend supplies.

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """By name. A single one has the empty name."""
        raise NotImplementedError

    @property
    def can_be_probed(self) -> bool:
        """False if the model makes its own backward passes, so that `loss_of` would train it."""
        raise NotImplementedError

    def loss_of(self, batch: Any) -> torch.Tensor:
        """The total loss of a batch that `wrapped_model` has unpacked, with no backward pass."""
        raise NotImplementedError

    def is_accumulating(self, steps: int) -> bool:
        """Whether the optimizer has yet to apply the last of `steps` steps."""
        raise NotImplementedError

    def optimizer_drivers(self) -> list[Any]:
        """The objects that may scale the loss or clip the gradients."""
        raise NotImplementedError

    @property
    def own_loops(self) -> list[Any]:
        """The objects whose methods make up the loops."""
        return [self]

    @property
    def schedules(self) -> list[Any]:
        """What else acts at certain steps, besides the hooks."""
        return []

    def drop_schedule(self) -> None:
        """Keep a learning rate that was set by hand, if the schedule would not follow it."""

    def run_loops(self) -> None:
        raise NotImplementedError

    def load_initial(self, saved: Checkpoint) -> None:
        """Load the weights that a run starts from, in the framework's way."""
        raise NotImplementedError

    def checkpoint_content(
        self, meta: dict[str, Any], with_optimizer: bool, with_gradients: bool
    ) -> dict[str, Any]:
        """The framework's kind of checkpoint, with `own_state` in its `meta`."""
        raise NotImplementedError

    def own_stage(self, stage: str) -> str | None:
        """The name that a stage of the framework's has in `EngineHook`, if it has one."""
        return stage

    def invoke_hook(self, hook: Any, stage: str, **details: Any) -> None:
        getattr(hook, stage)(self, **details)

    def end_early(self) -> None:
        """Call the stages that follow the loop."""
        self.call_hook("after_run")

    def set_clock(self, epoch: int, step: int) -> None:
        """Jump ahead, as if the steps in between had been taken."""
        self._epoch, self._iter = epoch, step

    def start_first_step(self, batch: Any) -> None:
        """Have the hooks prepare the first step, outside the loop."""
        raise NotImplementedError

    # Running.

    def run_workflow(self) -> None:
        try:
            self.run_loops()
        except _Stopped:
            self.end_early()
        finally:
            for loader in self.loaders.values():
                loader.close()

    @property
    def progress(self) -> Progress:
        is_done = self._stage == "after_train_iter"
        if not self.by_epoch:
            return Progress(self.iter + is_done, 0, None)
        if self._stage == "after_train_epoch":
            return Progress(self.iter, self.epoch + 1, None)
        if self._stage == "before_train_epoch":
            return Progress(self.iter, self.epoch, self._skipped_steps)
        if self._stage.endswith("_train_iter"):
            return Progress(self.iter + is_done, self.epoch, self.inner_iter + is_done)
        return Progress(self.iter, self.epoch, None)

    @property
    def is_between_epochs(self) -> bool:
        return self.by_epoch and self.progress.step_in_epoch is None

    @property
    def total_steps(self) -> int:
        return self.max_epochs * len(self.train_loader) if self.by_epoch else self.max_iters

    @property
    def ends_epoch(self) -> bool:
        """Whether the current step is the last of an epoch."""
        return self.by_epoch and self.inner_iter + 1 == len(self.train_loader)

    def seed_of(self, stage: str) -> int:
        # An epoch that is resumed halfway gets the seed that it had when it first began.
        step = self.iter - (self._skipped_steps if stage == "before_train_epoch" else 0)
        return derive_seed(self._run_seed, stage, self.epoch, step)

    def register_hook(self, hook: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(hook, EngineHook):
            super().register_hook(hook, *args, **kwargs)  # type: ignore[misc]
            return
        (priority,) = (*args, *kwargs.values())
        hook.priority = priority_number(priority)
        others = [priority_number(other.priority) for other in self._hooks]
        self._hooks.insert(bisect_right(others, hook.priority), hook)

    def call_hook(self, stage: str, **details: Any) -> None:
        if own := self.own_stage(stage):
            self._enter_stage(own)
        for hook in self._hooks:
            self.call_one_hook(hook, stage, **details)
        if own and self._resuming is not None:
            # An EMA hook makes its buffers in `before_run` and swaps them as an epoch starts. The
            # saved weights go in after whichever of these the saved run had been through.
            inside_epoch = self._resuming.progress.step_in_epoch is not None and self.by_epoch
            if own == ("before_train_epoch" if inside_epoch else "before_run"):
                self._finish_resume(self._resuming)
        if own:
            self.finish_stage(own)

    def _enter_stage(self, stage: str) -> None:
        steps = len(self.train_loader)
        if not self.by_epoch:
            if stage == "before_run":
                self.train_loader.seek(range(self.iter, sys.maxsize))
        elif stage == "before_train_epoch":
            first = self.epoch * steps
            self.train_loader.seek(range(first + self._skipped_steps, first + steps))
        elif stage == "before_train_iter":
            self._inner_iter += self._skipped_steps  # The framework's loop counts from 0.
        elif stage == "after_train_epoch":
            self._skipped_steps = 0
        self._stage = stage
        if self.stop_reason and stage.startswith("before_train"):
            raise _Stopped
        self.prepare_stage(stage)
        if stage in _SEEDED_STAGES:
            seed_everything(self.seed_of(stage))

    # A rehearsal's runner overrides the next methods and `write_checkpoint`, to skip work.

    def prepare_stage(self, stage: str) -> None:
        """Called before the hooks of a stage."""

    def finish_stage(self, stage: str) -> None:
        """Called after them."""

    def call_one_hook(self, hook: Any, stage: str, **details: Any) -> None:
        self.invoke_hook(hook, stage, **details)

    def fetch_batches(self, phase: str) -> Iterator[Any]:
        return self.loaders[phase].fetch()

    def compute_train_step(self, compute: Callable[[], Any]) -> Any:
        return compute()

    def compute_val_step(self, compute: Callable[[], Any]) -> Any:
        return compute()

    def compute_metrics(self, evaluation: Any) -> dict[str, Any]:
        return evaluation.measure(self)

    def notify(self, moment: str, *details: Any) -> None:
        """Call a method of `EngineHook` on the hooks of that kind."""
        for hook in self.hooks:
            if isinstance(hook, EngineHook):
                getattr(hook, moment)(self, *details)

    # Saving.

    @contextmanager
    def saving_together(self) -> Iterator[None]:
        """All ranks must enter. Rank 0's checkpoints then hold their state, and they wait."""
        if self.world_size == 1:
            yield
            return
        attributes = self._attributes.changed()
        self._rank_states = gather_differences(self.detector, attributes, self.hooks)
        try:
            yield
        finally:
            self._rank_states = ()
        wait_for_ranks()

    def save_now(self) -> None:
        """Save outside the schedule, through the checkpoint hook if there is one."""
        raise NotImplementedError

    def save_in(self, folder: str, name: str) -> None:
        """On rank 0. Save all that a resume needs, under a name of odet's choice."""
        raise NotImplementedError

    def save_as(
        self, path: Path, meta: dict[str, Any], *, with_optimizer: bool, links_latest: bool
    ) -> None:
        is_best = self.is_best(path)
        self.notify("before_save", path, with_optimizer, is_best)
        self.write_checkpoint(path, meta, with_optimizer)
        if links_latest:
            with suppress(OSError):  # Not every file system has links, and nothing needs this one.
                path.with_name("latest.pth").unlink(missing_ok=True)
                path.with_name("latest.pth").symlink_to(path.name)
        self.notify("after_save", path, with_optimizer, is_best)

    def delete_checkpoint(self, path: Path) -> None:
        self.notify("before_delete", path)
        path.unlink(missing_ok=True)

    @property
    def best(self) -> dict[str, Any]:
        """`best_score` and `best_ckpt`, once there is a best checkpoint."""
        return self.meta.setdefault("hook_msgs", {})

    def is_best(self, path: Path) -> bool:
        return str(path) == self.best.get("best_ckpt")

    def write_checkpoint(self, path: Path, meta: dict[str, Any], with_optimizer: bool) -> None:
        write_checkpoint(self.checkpoint_content(meta, with_optimizer, with_optimizer), path)

    def content_before_step(self, *, with_gradients: bool) -> dict[str, Any]:
        """A checkpoint that resumes at the current step, which must not have been applied."""
        stage, self._stage = self._stage, "before_train_iter"
        try:
            return self.checkpoint_content({}, True, with_gradients)
        finally:
            self._stage = stage

    def own_state(self, with_gradients: bool) -> dict[str, Any]:
        progress = self.progress
        is_pending = with_gradients and self.is_accumulating(progress.iter)
        return {
            "version": FORMAT_VERSION,
            "progress": asdict(progress),
            "steps_per_epoch": len(self.train_loader),
            "settings": self.settings,
            "stack": self.stack,
            "started_from": self._started_from,
            "optimizers_as_built": self._optimizers_as_built,
            "attributes": self._attributes.changed(),
            "hooks": {name: hook.state_dict() for name, hook in state.stateful_hooks(self.hooks)},
            "gradients": state.gradients_of(self.detector) if is_pending else {},
            "ranks": list(self._rank_states),
        }

    # Resuming.

    def resume_opened(self, saved: Checkpoint) -> None:
        """Resume from a checkpoint in memory, whose file this rank may not even see."""
        self._opened = saved
        self.resume(saved.name)  # A user's runner may extend it.
        if self.resumed_from is None:  # It has replaced it.
            Runner.resume(self, saved.name)

    def resume(self, checkpoint: str, resume_optimizer: bool = True, *_: Any, **__: Any) -> None:
        """Restore what hooks read in `before_run`; `call_hook` does the rest.

        The framework's `map_location` is not needed: each tensor is copied to where its owner is.
        """
        if self.resumed_from is not None:
            return  # An EMA hook's own `resume_from` must not undo the run's.
        saved, self._opened = self._opened, None
        if saved is None or saved.name != checkpoint:
            saved = Checkpoint.read(checkpoint)
        self._set_progress(saved.progress, saved.state.get("steps_per_epoch"))
        saved = self.restore(saved, with_optimizer=resume_optimizer)
        self.resumed_from, self._resuming = checkpoint, saved
        self.replay = saved.state.get("replay")

    def restore(self, saved: Checkpoint, *, with_optimizer: bool) -> Checkpoint:
        """Load the weights and the optimizers. Returns the checkpoint as it was loaded."""
        load_all_weights(self.detector, saved)
        if with_optimizer:
            self._restore_optimizers(saved)
        return saved

    def _set_progress(self, progress: Progress, steps_per_epoch: int | None) -> None:
        """Set the epoch and step from a checkpoint, whose epochs may have had another length."""
        if not self.by_epoch:
            self._iter = self._inner_iter = progress.iter
            return
        steps = len(self.train_loader)
        self._skipped_steps = (progress.step_in_epoch or 0) * steps // (steps_per_epoch or steps)
        self._epoch = progress.epoch
        self._iter = progress.epoch * steps + self._skipped_steps
        self._inner_iter = max(self._skipped_steps - 1, 0)

    def _restore_optimizers(self, saved: Checkpoint) -> None:
        stored = saved.content.get("optimizer")
        if stored is None:
            self.logger.warning(
                "%s has no optimizer state, so the optimizer starts anew.", saved.name
            )
            return
        states = {"": stored} if "" in self.optimizers else stored
        for name, optimizer in self.optimizers.items():
            then = state.group_sizes(states[name]["param_groups"])
            now = state.group_sizes(optimizer.param_groups)
            if then != now:
                raise OdetError(
                    f"Its optimizer's groups have {some_of(then)} parameters, "
                    f"but this one's have {some_of(now)}.",
                    code="checkpoint-mismatch",
                    where=saved.name,
                    remedy="Build the optimizer with those groups, or name the file in load_from.",
                )
            as_built = saved.state.get("optimizers_as_built", {}).get(name)
            state.restore_optimizer(optimizer, states[name], as_built)

    def _finish_resume(self, saved: Checkpoint) -> None:
        self._resuming = None
        ranks = saved.state.get("ranks", [])
        own = ranks[self.rank] if len(ranks) == self.world_size else {}
        if self.replay and ranks and self.world_size == 1:
            own = ranks[self.replay["rank"]]
        attributes, hooks = (
            saved.state.get(kind, {}) | own.get(kind, {}) for kind in ("attributes", "hooks")
        )
        load_weights(self.detector, saved.weights)
        if own.get("buffers"):
            buffers = dict(self.detector.named_buffers())
            for name in own["buffers"].keys() & buffers.keys():
                buffers[name].copy_(own["buffers"][name])
        self._attributes.restore(attributes)
        state.restore_gradients(self.detector, saved.state.get("gradients", {}))
        for name, hook in state.stateful_hooks(self.hooks):
            if name in hooks:
                hook.load_state_dict(hooks[name])
        self.logger.info("Resumed from %s at epoch %d, step %d.", saved.name, self.epoch, self.iter)
        self.notify("after_resume")

    @contextmanager
    def as_when_saved(self) -> Iterator[str]:
        """After a resume, set the counters back to the end of the last epoch or step.

        Yields the name of that stage.
        """
        now = self._stage, self._epoch, self._iter
        if self.is_between_epochs:
            self._stage, self._epoch = "after_train_epoch", self.epoch - 1
        else:
            self._stage, self._iter = "after_train_iter", self.iter - 1
        try:
            yield self._stage
        finally:
            self._stage, self._epoch, self._iter = now


def runner_with(base: type[Runner], ours: type[Runner]) -> Any:
    """A backend's runner, with the methods of another subclass of `Runner` on top."""
    return ours if base is Runner else type(ours.__name__, (base, ours), {})
