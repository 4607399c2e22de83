"""The two hooks that turn the real runner into a rehearsal's."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.nn.utils import clip_grad_norm_

from odet.cluster.ranks import from_main
from odet.engine.evaluation import Evaluation
from odet.engine.hooks import EngineHook
from odet.findings import OdetError
from odet.rehearsal.detections import plant_detections
from odet.rehearsal.plan import Plan
from odet.rehearsal.stages import StageClock

_GRADIENT_NORM = 1.0


class Tour(EngineHook):
    """Moves the runner's clock from one planned step to the next. Must run before all others."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._upcoming: Iterator[int] = iter(())

    def before_run(self, runner: Any) -> None:
        # The tour skips warm-up, often with random weights. Diverging would be its own doing.
        for optimizer in runner.optimizers.values():
            optimizer.register_step_pre_hook(_limit_gradients)
        if not runner.by_epoch:
            self._visit(runner, self._steps_ahead(runner))

    def before_train_epoch(self, runner: Any) -> None:
        length, ahead = self._plan.steps_per_epoch, self._steps_ahead(runner)
        if ahead and ahead[0] // length != runner.epoch:
            runner._epoch, runner._iter = ahead[0] // length, ahead[0]
        self._visit(runner, [step for step in ahead if step // length == runner.epoch])

    def before_train_iter(self, runner: Any) -> None:
        runner._iter = next(self._upcoming)
        runner._inner_iter = runner.iter - runner.epoch * self._plan.steps_per_epoch

    def _steps_ahead(self, runner: Any) -> list[int]:
        return [step for step in self._plan.steps if step >= runner.iter]

    def _visit(self, runner: Any, steps: list[int]) -> None:
        runner.train_loader.seek(steps)
        self._upcoming = iter(steps)


def _limit_gradients(optimizer: Any, args: Any, kwargs: Any) -> None:
    clip_grad_norm_(
        [p for group in optimizer.param_groups for p in group["params"]], _GRADIENT_NORM
    )


class Paused(BaseException):
    """Stops the runner as a kill would, with `checkpoint` to resume from."""

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint


class Witness(EngineHook):
    """Follows the stages and, if asked, pauses the run for a resume. Must run after all others."""

    def __init__(self, plan: Plan, clock: StageClock, saved: set[Path], *, pauses: bool) -> None:
        self._plan, self._clock, self._saved, self._pauses = plan, clock, saved, pauses
        self._has_evaluated = False
        self._checkpoint: tuple[int, Path] | None = None
        self._stage_before_save = "train"

    def after_resume(self, runner: Any) -> None:
        self._clock.enter("train")

    def after_train_iter(self, runner: Any) -> None:
        _require_finite_losses(runner)
        at_pause = runner.iter == self._plan.before_resume[-1]
        if self._pauses and at_pause and not self._plan.resumes_between_epochs:
            self._pause(runner)

    def after_train_epoch(self, runner: Any) -> None:
        if self._pauses:
            self._pause(runner)

    def before_evaluation(self, runner: Any, batches: int) -> None:
        self._has_evaluated = True
        self._clock.enter("evaluate")

    def before_scoring(self, runner: Any, dataset: Any, results: list[Any]) -> None:
        plant_detections(dataset, results)

    def after_evaluation(self, runner: Any, scores: dict[str, float]) -> None:
        self._clock.enter("train")

    def before_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        self._stage_before_save = self._clock.current
        self._clock.enter("checkpoint")

    def after_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        self._saved.add(path)
        if not is_best:
            self._checkpoint = runner.progress.iter, path
        self._clock.enter(self._stage_before_save)

    def _pause(self, runner: Any) -> None:
        """Evaluate and save now, unless the config's own intervals have seen to it."""
        for hook in runner.hooks:
            if isinstance(hook, Evaluation) and not self._has_evaluated:
                hook._do_evaluate(runner)
        # Only rank 0 sees the saves.
        if from_main(
            lambda: self._checkpoint is None or self._checkpoint[0] != runner.progress.iter
        ):
            with runner.saving_together():
                runner.save_now()
        if saved := from_main(lambda: self._checkpoint):  # Else the user's runner has its own way.
            raise Paused(saved[1])
        self._pauses = False


def _require_finite_losses(runner: Any) -> None:
    losses = runner.outputs.get("log_vars", {})
    broken = [name for name, value in losses.items() if "loss" in name and not math.isfinite(value)]
    # In half precision, random weights in place of pretrained ones can overflow by themselves.
    if broken and not getattr(runner.model.module, "fp16_enabled", False):
        raise OdetError(
            f"Not finite at step {runner.iter + 1}: {', '.join(broken)}.",
            code="non-finite-loss",
            where="model",
            remedy="Look for a division by zero, log(0) or sqrt(0), and for boxes of no size. "
            "If every term is named, the gradients of the step before may be the cause.",
        )
