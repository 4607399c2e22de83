"""A runner that visits only the planned steps, and mostly repeats earlier results."""

import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from copy import copy, deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch.nn.utils import clip_grad_norm_

from odet.checks.records import Monitors
from odet.config.components import role_classes
from odet.diagnostics.tracebacks import as_fault
from odet.diagnostics.user_code import is_user_code
from odet.distributed.signals import is_stop
from odet.engine.evaluation import Evaluation
from odet.engine.hooks import EngineHook
from odet.engine.loader import Loader
from odet.engine.runner import Runner
from odet.engine.state import all_groups, group_sizes, stateful_hooks
from odet.rehearsal.fast_forward.changes import StepCounters, Work, WorkSelector
from odet.rehearsal.fast_forward.plan import StepPlan
from odet.storage.checkpoints import Checkpoint, portable

_GRADIENT_NORM = 1.0
Hook: TypeAlias = Any
"""One of the framework's, of the user's, or an `EngineHook`."""


class _EndOfPlan(BaseException):
    """Leaves the runner's loop, which has no way to end early."""


@dataclass(frozen=True)
class Crash:
    error: Exception
    step: int
    moment: str
    """The step, epoch and hook, as a sentence for the user."""
    hook: Hook | None
    is_dry_step: bool
    is_certain: bool
    """Whether neither a jump of the clock nor a dry step can have caused it."""


@dataclass
class LastResults:
    """What each kind of work gave when it was last done for real. Dry work repeats it."""

    batch: Any = None
    outputs: dict[Work, dict[str, Any]] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    file: Path | None = None


@dataclass
class FinishedPass:
    """What is known of one pass along a plan. It does not keep the model in memory."""

    plan: StepPlan
    results: LastResults
    has_user_hooks: bool
    visited_steps: list[int] = field(default_factory=list)
    real_steps: int = 0
    work_done: set[Work] = field(default_factory=set)
    hook_stages_seen: set[str] = field(default_factory=set)
    unseen_by_workers: set[str] = field(default_factory=set)
    """What hooks changed in the data while the real run's loader workers would have lived on."""
    has_changed_structure: bool = False
    """Whether the user's hooks have added parameters or parameter groups."""
    reached_time_limit: bool = False

    def untested(self) -> Iterator[str]:
        schedule, visited = self.plan.schedule, self.visited_steps
        epochs_seen = {step // schedule.steps_per_epoch for step in visited}
        if left_out := schedule.total_steps - len(visited):
            epochs = (schedule.epochs or 0) - len(epochs_seen)
            whole = f", with {epochs:,} whole epochs" if epochs > 0 else ""
            yield f"{left_out:,} of the run's {schedule.total_steps:,} steps{whole}"
        if dry_steps := len(visited) - self.real_steps:
            yield f"the model at {dry_steps:,} of the visited steps: only the hooks ran there"
        if self.reached_time_limit:
            yield time_limit_text(self.plan)


def time_limit_text(plan: StepPlan) -> str:
    return (
        f"some planned steps: the hooks took more than {plan.time_limit} s, so the rehearsal "
        "skipped ahead. debug_config.time_limit gives them longer"
    )


class FastForwardRunner(Runner):
    """Overrides each of `Runner`'s costly methods. A hook that crashes does not end its run."""

    hooks_called_at_every_step: Sequence[Hook] = ()
    """These are also called for the steps that the clock jumps over."""
    has_changed_datasets = False
    _is_following = False

    def follow(
        self,
        plan: StepPlan,
        on_crash: Callable[[Crash], None],
        recorders: Sequence[Hook],
        monitors: Monitors | None = None,
        *,
        resume_from: Checkpoint | None = None,
        earlier: FinishedPass | None = None,
    ) -> FinishedPass:
        """Run along the plan. Work that an `earlier` pass did is real only where the plan says."""
        has_user_hooks = any(map(is_user_code, (*self.own_loops, *self.hooks)))
        self._pass = FinishedPass(
            plan, earlier.results if earlier else LastResults(), has_user_hooks
        )
        self._on_crash, self._monitors, self._is_following = on_crash, monitors, True
        self._selector = WorkSelector(self, plan, earlier.work_done if earlier else set())
        self._counters = StepCounters(self.detector)
        self._steps_ahead: deque[int] = deque()
        self._planned_step, self._dry_since = 0, time.monotonic()
        self._has_skipped_work = False
        self._data_changes_seen: set[str] = set()
        self._val_batches: list[Any] = []
        self.wrapped_model.runner = weakref.ref(self)
        if self.evaluation_hook is not None:
            self.evaluation_hook.adds_weak_detections = True
        for hook in recorders:
            self.register_hook(hook, "LOWEST")
        for optimizer in self.optimizers.values():
            optimizer.register_step_pre_hook(self._before_optimizer_step)

        structure = self._parameter_structure()
        if resume_from is not None:
            self.resume_opened(resume_from)
        try:
            with suppress(_EndOfPlan):
                self.run_workflow()
        except Exception as error:  # In the loop itself, which may be the user's.
            self._report_crash(error)
        self._pass.work_done = self._selector.work_done
        self._pass.has_changed_structure = (
            has_user_hooks and not plan.is_for_ranks and self._parameter_structure() != structure
        )
        changes = self._selector.changed
        self.has_changed_datasets = any(key.startswith(("data", "validation")) for key in changes)
        return self._pass

    def evaluate_unless_done(self) -> None:
        """For a run whose schedule has no evaluation, or that a crash ended before the first."""
        if self.evaluation_hook is not None and "evaluation" not in self._selector.work_done:
            with suppress(_EndOfPlan):
                self.call_one_hook(self.evaluation_hook, "_do_evaluate")
            self._pass.work_done = self._selector.work_done

    def _parameter_structure(self) -> tuple[object, ...]:
        shapes = {name: parameter.shape for name, parameter in self.detector.named_parameters()}
        return group_sizes(all_groups(self.optimizers.values())), shapes

    # Moving the clock.

    def prepare_stage(self, stage: str) -> None:
        if stage == "before_run":
            self._steps_ahead = deque(sorted(s for s in self._pass.plan.steps if s >= self.iter))
            self._planned_step, self._dry_since = self.iter, time.monotonic()
        elif stage == "before_train_epoch":
            self._jump_to_next_epoch()
        elif stage == "before_train_iter":
            self._call_hooks_for_jumped_steps()
            self._set_clock(self._planned_step)
            self._pass.visited_steps.append(self._planned_step)

    def _jump_to_next_epoch(self) -> None:
        if not self._steps_ahead:
            raise _EndOfPlan
        self._planned_step = self._steps_ahead[0]
        if (epoch := self._epoch_of(self._planned_step)) != self.epoch:
            self.set_clock(epoch, self._planned_step)

    def _planned_steps(self) -> Iterator[int]:
        """Those of this epoch, or of a whole iteration-based run."""
        plan = self._pass.plan
        while self._steps_ahead:
            if self.by_epoch and self._epoch_of(self._steps_ahead[0]) != self.epoch:
                break
            self._planned_step = self._steps_ahead.popleft()
            yield self._planned_step
            if not (plan.thorough or self._pass.reached_time_limit) and self._is_out_of_time():
                self._steps_ahead = deque(plan.essential(self._steps_ahead, self._planned_step))
        if not plan.schedule.ends_epoch(self._planned_step):
            raise _EndOfPlan

    def _call_hooks_for_jumped_steps(self) -> None:
        visited = self._pass.visited_steps
        if not (self.hooks_called_at_every_step and visited):
            return
        for step in range(visited[-1] + 1, self._planned_step):
            if self._is_out_of_time():
                return
            self._set_clock(step)
            for stage in ("before_train_iter", "after_train_iter"):
                for hook in self.hooks_called_at_every_step:
                    try:
                        self.invoke_hook(hook, stage)
                    except Exception as error:
                        self._report_crash(error, hook, stage, step)

    def _set_clock(self, step: int) -> None:
        self.set_clock(self.epoch, step)
        if self.by_epoch:
            self._inner_iter = step % self._pass.plan.schedule.steps_per_epoch

    def _epoch_of(self, step: int) -> int:
        return step // self._pass.plan.schedule.steps_per_epoch

    def _is_out_of_time(self) -> bool:
        """The safety net for very slow hooks. The time of real work does not count."""
        if time.monotonic() - self._dry_since > self._pass.plan.time_limit:
            self._pass.reached_time_limit = True
        return self._pass.reached_time_limit

    # Calling hooks.

    def finish_stage(self, stage: str) -> None:
        if self._monitors is not None and stage in ("before_train_iter", "after_train_iter"):
            self._monitors.notify("before_step" if stage == "before_train_iter" else "after_step")

    def call_one_hook(self, hook: Hook, stage: str, **details: Any) -> None:
        if not self._is_following:  # MMEngine calls hooks as it loads the initial weights.
            super().call_one_hook(hook, stage, **details)
            return
        self._pass.hook_stages_seen.add(stage)
        is_users = is_user_code(hook)
        # At a dry step these have nothing to do. So the last real gradients stay for other hooks.
        updates_weights = isinstance(
            hook, role_classes("optimizer hook") + role_classes("ema hook")
        )
        if self.is_dry_step and stage == "after_train_iter" and updates_weights and not is_users:
            return
        monitors = self._monitors if is_users else None
        try:
            with monitors.around_user_hook(hook) if monitors else nullcontext():
                super().call_one_hook(hook, stage, **details)
        except SystemExit as error:
            if not is_stop(error):  # Some hooks end a run early with a plain `sys.exit()`.
                self._report_crash(as_fault(error), hook, stage)
            raise _EndOfPlan from None
        except Exception as error:
            self._report_crash(error, hook, stage)
            if stage in ("before_run", "before_train") and not isinstance(hook, EngineHook):
                # It has not set itself up, so each later call would fail for the same cause.
                self._hooks = [other for other in self._hooks if other is not hook]

    def _report_crash(
        self, error: Exception, hook: Hook | None = None, stage: str = "", step: int | None = None
    ) -> None:
        step, visited = self._planned_step if step is None else step, self._pass.visited_steps
        has_jumped = bool(visited) and visited[-1] - visited[0] >= len(visited)
        # These hooks do nothing but the work that is either real or left out.
        does_only_work = (
            isinstance(hook, (EngineHook, *role_classes("optimizer hook")))
            or hook is self.checkpoint_hook
        )
        is_certain = (
            hook is None
            or not (has_jumped or self._has_skipped_work)
            or (does_only_work and not is_user_code(hook))
        )
        moment = f"At step {step + 1:,} of {self._pass.plan.schedule.total_steps:,}"
        if self.by_epoch:
            moment += f", in epoch {self._epoch_of(step) + 1}"
        if hook is not None and not isinstance(hook, EngineHook):
            moment += f", in {type(hook).__name__}.{stage}"
        self._on_crash(Crash(error, step, f"{moment}.", hook, self.is_dry_step, is_certain))

    # The costly work.

    def fetch_batches(self, phase: str) -> Iterator[Any]:
        if phase == "train":
            return self._training_batches(self.train_loader)
        self._val_batches = self._val_batches or list(super().fetch_batches(phase))
        return iter(deepcopy(self._val_batches))

    def _training_batches(self, loader: Loader) -> Iterator[Any]:
        results = self._pass.results
        for step in self._planned_steps():
            self.is_dry_step = not self._is_real("step")
            self._note_changes_unseen_by_workers(loader)
            if not self.is_dry_step:
                try:
                    with self._clock_stopped():
                        results.batch = self._fetch_one(loader, step)
                except Exception as error:
                    self._go_on_after(error, can_repeat=results.batch is not None)
                self._selector.accept_changes()
            may_be_changed = self._pass.has_user_hooks or not self.is_dry_step
            yield deepcopy(results.batch) if may_be_changed else results.batch

    def _fetch_one(self, loader: Loader, step: int) -> Any:
        if self._pass.results.batch is not None:  # Workers have had their test, and start slowly.
            return loader.batch_at(step)
        loader.seek([step])
        (batch,) = loader.fetch()
        return batch

    def _note_changes_unseen_by_workers(self, loader: Loader) -> None:
        changes = {key for key in self._selector.changed if key.startswith("data.")}
        if loader.num_workers and (loader.has_persistent_workers or not self.by_epoch):
            self._pass.unseen_by_workers |= changes - self._data_changes_seen
        self._data_changes_seen |= changes

    def compute_train_step(self, compute: Callable[[], Any]) -> Any:
        outputs = self._pass.results.outputs
        self.is_dry_step = not self._is_real("step")
        if not self.is_dry_step:
            try:
                with self._real_work("step"):
                    self.notify("before_real_step")
                    with self._counters.advanced_to(self._planned_step):
                        result = compute()
            except Exception as error:
                self._go_on_after(error, can_repeat="step" in outputs)
                self.is_dry_step = True
            else:
                self._pass.real_steps += 1
                outputs["step"] = _without_graph(result)
                return result
        self._has_skipped_work = True
        return _without_graph(outputs["step"])

    def compute_val_step(self, compute: Callable[[], Any]) -> Any:
        outputs = self._pass.results.outputs
        if self._is_real("val step"):
            try:
                with self._real_work("val step"):
                    outputs["val step"] = _without_graph(compute())
            except Exception as error:
                self._report_crash(error)
        return _without_graph(outputs.get("val step", {}))

    def _before_optimizer_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self.is_dry_step:
            optimizer.zero_grad()  # Without gradients, it changes nothing.
        else:
            # The jumps skip the warm-up, so diverging would be the rehearsal's own fault.
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            clip_grad_norm_(parameters, _GRADIENT_NORM)

    def compute_metrics(self, evaluation: Evaluation) -> dict[str, Any]:
        if self._is_real("evaluation"):
            with self._real_work("evaluation"):
                self._pass.results.metrics = super().compute_metrics(evaluation)
        else:
            self._has_skipped_work = True
            evaluation.repeat(self, copy(self._pass.results.metrics))
        return copy(self._pass.results.metrics)

    def write_checkpoint(self, path: Path, meta: dict[str, Any], with_optimizer: bool) -> None:
        work: Work = "best save" if self.is_best(path) else "save"
        if self._is_real(work):
            with self._real_work(work):
                super().write_checkpoint(path, meta, with_optimizer)
        else:
            self._has_skipped_work = True
            self._require_savable_state()
            _link_or_touch(path, self._pass.results.file)  # So that hooks find a file there.
        self._pass.results.file = path

    def _require_savable_state(self) -> None:
        portable(self.meta, "runner.meta")
        for name, hook in stateful_hooks(self.hooks):
            portable(hook.state_dict(), name)

    def _is_real(self, work: Work) -> bool:
        return self._selector.is_real(work, self._planned_step, has_counters=bool(self._counters))

    @contextmanager
    def _real_work(self, work: Work) -> Iterator[None]:
        try:
            with self._clock_stopped():
                yield
        finally:  # Work that has crashed is not tried again either.
            self._selector.mark_done(work)

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._dry_since += time.monotonic() - started

    def _go_on_after(self, error: Exception, *, can_repeat: bool) -> None:
        self._report_crash(error)
        if not can_repeat:
            raise _EndOfPlan


def _link_or_touch(path: Path, earlier: Path | None) -> None:
    if earlier and path != earlier:
        path.unlink(missing_ok=True)
        with suppress(OSError):  # It has been deleted, or the file system has no hard links.
            os.link(earlier, path)
    if not os.path.lexists(path):
        path.touch()


def _without_graph(outputs: Any) -> Any:
    """A copy of a step's outputs, which hooks may change in place. A backward pass does nothing."""
    if not isinstance(outputs, dict):
        return outputs
    return {
        name: value.detach().requires_grad_(value.requires_grad).clone()
        if isinstance(value, torch.Tensor)
        else copy(value)
        for name, value in outputs.items()
    }
