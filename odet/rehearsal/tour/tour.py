"""One pass of one runner along a plan. A hook that crashes does not end it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmcv.runner import Hook, OptimizerHook

from odet.checks.own_code import is_users
from odet.engine.evaluation import Evaluation
from odet.engine.hooks import EngineHook
from odet.rehearsal.stages import StageClock
from odet.rehearsal.tour.casting import Casting, Work
from odet.rehearsal.tour.itinerary import Curtain, Itinerary
from odet.rehearsal.tour.plan import Plan
from odet.rehearsal.tour.understudies import Script, Understudies
from odet.rehearsal.tour.witness import Witness


@dataclass(frozen=True)
class Crash:
    error: Exception
    step: int
    moment: str
    """As a user would say it."""
    hook: Hook | None
    is_dry: bool
    is_certain: bool
    """Whether the jumps and the dry work cannot have caused it."""


@dataclass(frozen=True)
class Record:
    """What is left of a tour. It does not hold the model."""

    plan: Plan
    visited: list[int]
    rates: dict[int, float]
    script: Script
    done: set[Work]


class Tour:
    def __init__(
        self,
        runner: Any,
        plan: Plan,
        clock: StageClock,
        saved: set[Path],
        on_crash: Callable[[Crash], None],
        *,
        after: Record | None = None,
    ) -> None:
        """Work that the tour `after` did for real is not done again, unless the plan says so."""
        self.runner, self.plan, self._clock, self._on_crash = runner, plan, clock, on_crash
        self.hooks = list(runner.hooks)
        """Those that the config gave it."""
        self.stages_seen: set[str] = set()
        self.around_users_hook: Callable[[Hook], AbstractContextManager[object]] = nullcontext
        self.script: Script = after.script if after else Script()
        done: set[Work] = after.done if after else set()
        self.itinerary, self.casting = Itinerary(plan), Casting(runner, plan, done)
        self.witness = Witness(plan.schedule, clock, saved)
        self.understudies = Understudies(
            runner, self.itinerary, self.casting, self.script, lambda e: self._crashed(e, None)
        )
        runner.guard.saves_replay = False
        runner.train_loader.steps_per_epoch = plan.schedule.steps_per_epoch
        runner.register_hook(self.witness, "LOWEST")
        runner.register_hook(self.itinerary, "HIGHEST")
        runner.hooks.sort(key=lambda hook: hook is not self.itinerary)  # Before any other HIGHEST.
        runner.call_one_hook = self._supervise

    def run(self) -> None:
        with suppress(Curtain):
            try:
                self.runner.run_workflow()
            except Exception as error:  # In the loop itself, which may be the user's.
                self._crashed(error, None)

    @property
    def record(self) -> Record:
        visited, rates = self.itinerary.visited, self.witness.rates
        return Record(self.plan, visited, rates, self.script, self.casting.done)

    def evaluate_if_never(self) -> None:
        for hook in self.hooks:
            if isinstance(hook, Evaluation) and "evaluation" not in self.casting.done:
                self._supervise(hook, "_do_evaluate")

    def _supervise(self, hook: Hook, stage: str) -> None:
        runner = self.runner
        self.stages_seen.add(stage)
        is_idle = runner.is_dry_step and stage == "after_train_iter"
        if is_idle and isinstance(hook, OptimizerHook) and not is_users(hook):
            return  # So the last real gradients stay, for hooks that read them.
        try:
            with self.around_users_hook(hook) if is_users(hook) else nullcontext():
                getattr(hook, stage)(runner)
        except SystemExit:  # Some hooks stop a run early in this way.
            raise Curtain from None
        except Exception as error:
            self._crashed(error, hook, stage)

    def _crashed(self, error: Exception, hook: Hook | None, stage: str = "") -> None:
        runner, step = self.runner, self.itinerary.step
        is_whole = self.understudies.is_all_real and not self.itinerary.has_jumped
        # These do nothing but the work that is either real or left out.
        is_worker = isinstance(hook, EngineHook | OptimizerHook) or hook is runner.checkpoint_hook
        is_certain = hook is None or is_whole or (is_worker and not is_users(hook))
        moment = f"At step {step + 1:,} of {self.plan.schedule.total_steps:,}"
        if runner.by_epoch:
            moment += f", in epoch {step // self.plan.schedule.steps_per_epoch + 1}"
        if hook is not None and not isinstance(hook, EngineHook):
            moment += f", in {type(hook).__name__}.{stage}"
        self._on_crash(Crash(error, step, f"{moment}.", hook, runner.is_dry_step, is_certain))
        self._clock.enter("train")
