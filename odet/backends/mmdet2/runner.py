"""MMCV's runners, made to save whole checkpoints and to resume exactly.

The loops stay MMCV's, or those of the user's own runner class. Everything here happens around
their calls to hooks.
"""

import inspect
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmcv.runner import HOOKS, BaseRunner, EpochBasedRunner, Hook, IterBasedRunner
from mmcv.runner.checkpoint import get_state_dict, weights_to_cpu
from torch.optim import Optimizer

from odet.backends.mmdet2 import state
from odet.backends.mmdet2.hooks import CheckpointHook, EngineHook
from odet.backends.mmdet2.loader import Loader
from odet.backends.mmdet2.model import OnDevice
from odet.backends.mmdet2.nan_guard import NanGuardHook
from odet.backends.mmdet2.state import RankState, gather_differences
from odet.checks.records import ClassTransfer
from odet.config.components import component_class
from odet.diagnostics.findings import OdetError, some_of
from odet.diagnostics.user_code import is_user_function
from odet.distributed.ranks import wait_for_ranks
from odet.project.stack import running_stack
from odet.seeding import derive_seed, seed_everything
from odet.storage.checkpoints import (
    FORMAT_VERSION,
    Checkpoint,
    Progress,
    load_all_weights,
    load_weights,
    portable,
    write_checkpoint,
)

# After evaluation (70), so that a checkpoint holds its own metric, and before the loggers (90).
CHECKPOINT_PRIORITY = 80

_SEEDED_STAGES = ("before_train_epoch", "before_train_iter", "after_train_epoch")


class _Stopped(BaseException):
    """Leaves MMCV's loop, which has no way to end early."""


class Runner(BaseRunner):
    """What the epoch-based and the iteration-based runner share."""

    by_epoch: bool
    model_wrapper = OnDevice
    """The class of `model`."""
    evaluation_hook: Any = None
    checkpoint_hook: Any = None
    optimizer_hook: Any = None
    resumed_from: str | None = None
    class_transfer: ClassTransfer | None = None
    """What was carried over from `load_from`, if its classes are not those of this run."""
    is_mirrored = False
    """Whether `work_dir` is the local mirror of a folder on a bucket."""
    users_save: Callable[..., None] | None = None
    """A `save_checkpoint` of the user's that writes the file itself. odet adds its state."""
    guard: NanGuardHook
    is_dry_step = False
    """Set while a rehearsal repeats an earlier result. The NaN guard skips such a step."""
    stop_reason: str | None = None
    """Once it is set, the run takes no further step."""
    replay: dict[str, Any] | None = None
    """What the NaN guard recorded of the next step, if the run was resumed to replay it."""

    _epoch: int
    _iter: int
    _inner_iter: int
    _stage = ""
    _opened: Checkpoint | None = None
    _resuming: Checkpoint | None = None
    _rank_states: Sequence[RankState] = ()
    _skipped_steps = 0
    """How much of this epoch was done before a resume."""

    def prepare(
        self,
        loaders: dict[str, Loader],
        workflow: list[tuple[str, int]],
        seed: int,
        settings: dict[str, str],
        started_from: str | None,
    ) -> None:
        """Take what MMCV's constructor has no arguments for. `loaders` is keyed by phase."""
        self.train_loader = self.data_loader = loaders["train"]
        self.loaders, self._workflow, self._seed = loaders, workflow, seed
        for phase, loader in loaders.items():
            loader.batch_source = partial(self.fetch_batches, phase)
        self.settings, self._started_from = settings, started_from
        self.stack = running_stack()  # Now, because the files may be edited while the run goes on.
        self._attributes = state.ModuleAttributes(self.model.module)
        self._optimizers_as_built = {
            name: state.group_settings(optimizer) for name, optimizer in self.optimizers.items()
        }

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """By name. MMCV holds either one optimizer or a dictionary of them."""
        return self.optimizer if isinstance(self.optimizer, dict) else {"": self.optimizer}

    def run_workflow(self) -> None:
        try:
            self.run([self.loaders[phase] for phase, _ in self._workflow], self._workflow)
        except _Stopped:
            self.call_hook("after_run")
        finally:
            for loader in self.loaders.values():
                loader.close()

    @property
    def progress(self) -> Progress:
        raise NotImplementedError

    def _set_progress(self, progress: Progress, steps_per_epoch: int | None) -> None:
        """Set the epoch and step from a checkpoint, whose epochs may have had another length."""
        raise NotImplementedError

    def seed_of(self, stage: str) -> int:
        # An epoch that is resumed halfway gets the seed that it had when it first began.
        step = self.iter - (self._skipped_steps if stage == "before_train_epoch" else 0)
        return derive_seed(self._seed, stage, self.epoch, step)

    def call_hook(self, stage: str) -> None:
        self._stage = stage
        if self.stop_reason and stage.startswith("before_train"):
            raise _Stopped
        self.prepare_stage(stage)
        if stage in _SEEDED_STAGES:
            seed_everything(self.seed_of(stage))
        for hook in self._hooks:
            self.call_one_hook(hook, stage)
        if self._resuming is not None:
            # An EMA hook makes its buffers in `before_run` and swaps them as an epoch starts. The
            # saved weights go in after whichever of these the saved run had been through.
            inside_epoch = self._resuming.progress.step_in_epoch is not None and self.by_epoch
            if stage == ("before_train_epoch" if inside_epoch else "before_run"):
                self._finish_resume(self._resuming)

    # A rehearsal's runner overrides the next four methods and `write_checkpoint`, to skip work.

    def prepare_stage(self, stage: str) -> None:
        """Called before the hooks of a stage."""

    def call_one_hook(self, hook: Hook, stage: str) -> None:
        getattr(hook, stage)(self)

    def fetch_batches(self, phase: str) -> Iterator[Any]:
        return self.loaders[phase].fetch()

    def compute_metrics(self, evaluation: Any) -> dict[str, Any]:
        return evaluation.measure(self)

    def notify(self, moment: str, *details: Any) -> None:
        """Call a method of `EngineHook` on the hooks of that kind."""
        for hook in self.hooks:
            if isinstance(hook, EngineHook):
                getattr(hook, moment)(self, *details)

    def register_checkpoint_hook(self, checkpoint_config: dict[str, Any] | None) -> None:
        if checkpoint_config is None:
            return
        settings = {"type": "CheckpointHook", **checkpoint_config}
        if component_class(settings, "hook") is CheckpointHook.__base__:
            settings["type"] = CheckpointHook
        self.checkpoint_hook = HOOKS.build(settings)
        self.register_hook(self.checkpoint_hook, CHECKPOINT_PRIORITY)

    @contextmanager
    def saving_together(self) -> Iterator[None]:
        """All ranks must enter. Rank 0's checkpoints then hold their state, and they wait."""
        if self.world_size == 1:
            yield
            return
        attributes = self._attributes.changed()
        self._rank_states = gather_differences(self.model.module, attributes, self.hooks)
        try:
            yield
        finally:
            self._rank_states = ()
        wait_for_ranks()

    def save_now(self) -> None:
        """Save outside the schedule, through the checkpoint hook if there is one."""
        if self.checkpoint_hook is not None:
            self.checkpoint_hook._save_checkpoint(self)
        elif self.rank == 0:
            self.save_checkpoint(self.work_dir)

    def save_checkpoint(
        self,
        out_dir: str,
        filename_tmpl: str | None = None,
        save_optimizer: bool = True,
        meta: dict[str, Any] | None = None,
        create_symlink: bool = True,
    ) -> None:
        if self.by_epoch and not self._stage.endswith("_iter"):
            path = Path(out_dir, (filename_tmpl or "epoch_{}.pth").format(self.epoch + 1))
        else:
            path = Path(out_dir, (filename_tmpl or "iter_{}.pth").format(self.iter + 1))
        is_best = self.is_best(path)
        self.notify("before_save", path, save_optimizer, is_best)
        self.write_checkpoint(path, meta or {}, save_optimizer)
        if create_symlink:
            with suppress(OSError):  # Not every file system has links, and nothing needs this one.
                path.with_name("latest.pth").unlink(missing_ok=True)
                path.with_name("latest.pth").symlink_to(path.name)
        self.notify("after_save", path, save_optimizer, is_best)

    def delete_checkpoint(self, path: Path) -> None:
        self.notify("before_delete", path)
        path.unlink(missing_ok=True)

    @property
    def is_between_epochs(self) -> bool:
        return self.by_epoch and self.progress.step_in_epoch is None

    def is_best(self, path: Path) -> bool:
        return str(path) == self.meta.get("hook_msgs", {}).get("best_ckpt")

    def write_checkpoint(self, path: Path, meta: dict[str, Any], with_optimizer: bool) -> None:
        content = self._content(meta, with_optimizer, with_optimizer)
        if self.users_save is not None:
            theirs = self._saved_by_user(self.users_save, path, meta, with_optimizer)
            content |= theirs | {"meta": portable(theirs.get("meta", {}), "meta") | content["meta"]}
        write_checkpoint(content, path)

    def _saved_by_user(
        self, save: Callable[..., None], path: Path, meta: dict[str, Any], with_optimizer: bool
    ) -> dict[str, Any]:
        """What the user's method writes. It writes aside, since a kill would leave half a file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as aside:
            settings = {"save_optimizer": with_optimizer, "meta": dict(meta)}
            save(aside, filename_tmpl=path.name, create_symlink=False, **settings)
            written = Path(aside, path.name)
            content = torch.load(written, "cpu", weights_only=False) if written.is_file() else {}
            for other in set(Path(aside).iterdir()) - {written}:
                other.replace(path.with_name(other.name))
        return content

    def content_before_step(self, *, with_gradients: bool) -> dict[str, Any]:
        """A checkpoint that resumes at the current step, which must not have been applied."""
        stage, self._stage = self._stage, "before_train_iter"
        try:
            return self._content({}, True, with_gradients)
        finally:
            self._stage = stage

    def _content(
        self, meta: dict[str, Any], with_optimizer: bool, with_gradients: bool
    ) -> dict[str, Any]:
        counters = {"epoch": self.epoch + 1, "iter": self.progress.iter, "time": time.asctime()}
        meta = {**meta, **self.meta, **counters, "odet": self._state(with_gradients)}
        content = {
            "meta": portable(meta, "runner.meta"),
            "state_dict": weights_to_cpu(get_state_dict(self.model)),
        }
        if with_optimizer:
            content["optimizer"] = portable(self._optimizer_state(), "optimizer")
        return content

    def _optimizer_state(self) -> dict[str, Any]:
        states = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        return states if isinstance(self.optimizer, dict) else states[""]

    def _state(self, with_gradients: bool) -> dict[str, Any]:
        progress = self.progress
        gradients = state.pending_gradients(self.model.module, self.hooks, progress.iter)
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
            "gradients": gradients if with_gradients else {},
            "ranks": list(self._rank_states),
        }

    def resume_opened(self, saved: Checkpoint) -> None:
        """Resume from a checkpoint in memory, whose file this rank may not even see."""
        self._opened = saved
        self.resume(saved.name)  # A user's runner may extend it.
        if self.resumed_from is None:  # It has replaced it.
            Runner.resume(self, saved.name)

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> Any:
        if self._opened is None or self._opened.name != filename:
            return super().load_checkpoint(filename, *args, **kwargs)
        load_weights(self.model.module, self._opened.weights)  # For a user's own `resume`.
        return self._opened.content

    def resume(
        self, checkpoint: str, resume_optimizer: bool = True, map_location: Any = None
    ) -> None:
        """Restore what hooks read in `before_run`; `call_hook` does the rest.

        `map_location` is MMCV's, and not needed: each tensor is copied to where its owner is.
        """
        if self.resumed_from is not None:
            return  # An EMA hook's own `resume_from` must not undo the run's.
        saved, self._opened = self._opened, None
        if saved is None or saved.name != checkpoint:
            saved = Checkpoint.read(checkpoint)
        self._set_progress(saved.progress, saved.state.get("steps_per_epoch"))
        load_all_weights(self.model.module, saved)
        if resume_optimizer:
            self._restore_optimizers(saved)
        for key in saved.meta.keys() - self.meta.keys() - {"odet", "epoch", "iter", "time"}:
            self.meta[key] = saved.meta[key]
        self.resumed_from, self._resuming = checkpoint, saved
        self.replay = saved.state.get("replay")

    def _restore_optimizers(self, saved: Checkpoint) -> None:
        stored = saved.content.get("optimizer")
        if stored is None:
            self.logger.warning(
                "%s has no optimizer state, so the optimizer starts anew.", saved.name
            )
            return
        states = stored if isinstance(self.optimizer, dict) else {"": stored}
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
        load_weights(self.model.module, saved.weights)
        if own.get("buffers"):
            buffers = dict(self.model.module.named_buffers())
            for name in own["buffers"].keys() & buffers.keys():
                buffers[name].copy_(own["buffers"][name])
        self._attributes.restore(attributes)
        state.restore_gradients(self.model.module, saved.state.get("gradients", {}))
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


class EpochRunner(Runner, EpochBasedRunner):
    by_epoch = True

    @property
    def progress(self) -> Progress:
        if self._stage == "after_train_epoch":
            return Progress(self.iter, self.epoch + 1, None)
        if self._stage == "before_train_epoch":
            return Progress(self.iter, self.epoch, self._skipped_steps)
        if self._stage.endswith("_train_iter"):
            done = self._stage == "after_train_iter"
            return Progress(self.iter + done, self.epoch, self.inner_iter + done)
        return Progress(self.iter, self.epoch, None)

    def _set_progress(self, progress: Progress, steps_per_epoch: int | None) -> None:
        steps = len(self.train_loader)
        self._skipped_steps = (progress.step_in_epoch or 0) * steps // (steps_per_epoch or steps)
        self._epoch = progress.epoch
        self._iter = progress.epoch * steps + self._skipped_steps
        self._inner_iter = max(self._skipped_steps - 1, 0)

    def call_hook(self, stage: str) -> None:
        steps = len(self.train_loader)
        if stage == "before_train_epoch":
            first = self.epoch * steps
            self.train_loader.seek(range(first + self._skipped_steps, first + steps))
        elif stage == "before_train_iter":
            self._inner_iter += self._skipped_steps  # MMCV's loop counts from 0.
        elif stage == "after_train_epoch":
            self._skipped_steps = 0
        super().call_hook(stage)


class IterRunner(Runner, IterBasedRunner):
    by_epoch = False

    @property
    def progress(self) -> Progress:
        return Progress(self.iter + (self._stage == "after_train_iter"), 0, None)

    def _set_progress(self, progress: Progress, steps_per_epoch: int | None) -> None:
        self._iter = self._inner_iter = progress.iter

    def call_hook(self, stage: str) -> None:
        if stage == "before_run":
            self.train_loader.seek(range(self.iter, sys.maxsize))
        super().call_hook(stage)


def runner_class(configured: type, base: type[Runner] = Runner) -> type[Runner]:
    """odet's runner in place of the config's. A user's subclass keeps its own methods."""
    ours: Any = IterRunner if issubclass(configured, IterBasedRunner) else EpochRunner
    if base is not Runner:
        ours = type(ours.__name__, (base, ours), {})
    if issubclass(ours, configured):
        return ours
    return type(configured.__name__, (configured, ours), _around_own_save(configured))


def _around_own_save(configured: Any) -> dict[str, Any]:
    """If no `super()` leads from the user's `save_checkpoint` to odet's, odet's must call it."""
    methods = (vars(cls).get("save_checkpoint") for cls in configured.__mro__)
    if all(
        "super" in inspect.unwrap(method).__code__.co_names
        for method in filter(is_user_function, methods)
    ):
        return {}
    return {"save_checkpoint": Runner.save_checkpoint, "users_save": configured.save_checkpoint}
