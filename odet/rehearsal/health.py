"""Try the model on the hardest batches, and judge its losses and gradients."""

from collections.abc import Iterator
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from odet.checks.model.gradients import Wrapping, check_gradients, check_optimised
from odet.checks.model.losses import check_losses
from odet.checks.model.steps import Step, recorded
from odet.checks.own_code import is_users
from odet.engine.batches import picture_names
from odet.engine.finiteness import has_loss_scaler, is_finite, with_non_finite_gradients
from odet.engine.hooks import EngineHook
from odet.engine.snapshot import Snapshot
from odet.findings import Finding, OdetError, some_of
from odet.rehearsal.faults import Faults


@dataclass(frozen=True)
class Probe:
    batch: Any
    label: str
    is_possible: bool = True


class Health(EngineHook):
    """Probes inside the first step, when hooks have given the model all that it expects."""

    def __init__(self, runner: Any, probes: Iterator[Probe], faults: Faults) -> None:
        self._runner, self._probes, self._faults = runner, probes, faults
        self._model = runner.model.module
        self._as_built = frozenset(n for n, p in self._model.named_parameters() if p.requires_grad)
        self._steps: list[Step] = []
        self._recording = ExitStack()

    def before_real_step(self, runner: Any) -> None:
        self._recording.close()
        for probe in self._probes:
            self._try(probe)
        self._steps.append(step := Step(f"step {runner.iter + 1:,}"))
        self._recording.enter_context(recorded(self._model, step))

    def after_train_iter(self, runner: Any) -> None:
        self._recording.close()

    def findings(self, world_size: int | None, *, finds_unused: bool) -> Iterator[Finding]:
        self._recording.close()
        if steps := [step for step in self._steps if step.gradients]:
            yield from check_losses([step for step in steps if step.terms], world_size)
            yield from check_gradients(steps, Wrapping(world_size, finds_unused, self._as_built))
            yield from check_optimised(steps, self._model, self._runner.optimizers.values())

    def _try(self, probe: Probe) -> None:
        step, snapshot = Step(probe.label, probe.is_possible), Snapshot(self._model)
        snapshot.take()
        try:
            with recorded(self._model, step):
                batch = self._runner.model.unpack(deepcopy(probe.batch))
                self._model.train_step(batch, self._runner.optimizer)["loss"].backward()
            self._require_finite(step)
        except Exception as error:
            if probe.is_possible:
                pictures = some_of(dict.fromkeys(picture_names(probe.batch)))
                self._faults.crashed(error, f"With {probe.label}: {pictures}.")
        else:
            self._steps.append(step)
        finally:
            self._model.zero_grad()
            snapshot.restore()

    def _require_finite(self, step: Step) -> None:
        if has_loss_scaler(self._runner):  # Random weights can overflow half precision.
            return
        terms = [n for n, term in step.terms.items() if "loss" in n and not is_finite(term.value)]
        broken = with_non_finite_gradients(self._model.parameters())
        names = [name for name, p in self._model.named_parameters() if id(p) in broken]
        if terms or names:
            raise OdetError(
                f"Not finite: {', '.join(terms) or f'the gradients of {some_of(names[::-1])}'}.",
                code="non-finite-loss",
                where="model",
                remedy="Look for a division by zero, log(0), sqrt(0), or the mean of nothing.",
            )


def has_users_code(model: Any) -> bool:
    """In its modules, or in what they hold, such as assigners and coders."""
    modules = list(model.modules())
    held = (value for module in modules for value in vars(module).values())
    return any(map(is_users, (*modules, *held)))
