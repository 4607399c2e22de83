"""Try the model on the hardest batches, and judge its losses and gradients."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch

from odet.checks.model.gradients import Wrapping, check_gradients, check_optimised
from odet.checks.model.host_tensors import HostTensors, stray_attributes
from odet.checks.model.losses import check_losses
from odet.checks.model.sizes import Shape, doubtful_shapes, extract
from odet.checks.model.steps import Step, recorded
from odet.checks.model.targets import watching_targets
from odet.checks.model.wiring import watching_inputs
from odet.checks.own_code import has_users_code, is_users
from odet.engine.batches import picture_names
from odet.engine.finiteness import has_loss_scaler, is_finite, with_non_finite_gradients
from odet.engine.hooks import EngineHook
from odet.engine.snapshot import Snapshot
from odet.findings import Finding, OdetError, some_of
from odet.rehearsal.faults import Faults
from odet.rehearsal.probes import Odds, Probe, Probing


class Health(EngineHook):
    """Probes inside the first step, when hooks have given the model all that it expects."""

    def __init__(
        self, runner: Any, probing: Probing | None, faults: Faults, at_start: Callable[[], None]
    ) -> None:
        self._runner, self._probing, self._faults = runner, probing, faults
        self._model, self._at_start = runner.model.module, at_start
        self._is_own = has_users_code(self._model)
        self._as_built = frozenset(n for n, p in self._model.named_parameters() if p.requires_grad)
        self._strays = stray_attributes(self._model)
        self._probed: list[Step] = []
        self._taken: list[Step] = []
        self._seen: dict[str, Finding] = {}
        self._recording = ExitStack()
        self._trained_shape: Shape | None = None

    def before_real_step(self, runner: Any) -> None:
        self._recording.close()
        if not self._taken:
            self._at_start()
            for probe in self._probing.probes(is_thorough=self._is_own) if self._probing else ():
                self._try(probe)
            self._try_full_sizes()
        self._taken.append(step := Step(f"step {runner.iter + 1:,}"))
        self._recording.enter_context(recorded(self._model, step))

    def after_train_iter(self, runner: Any) -> None:
        self._recording.close()

    def findings(
        self, world_size: int | None, *, finds_unused: bool, has_zoos_losses: bool
    ) -> Iterator[Finding]:
        self._recording.close()
        yield from self._seen.values()
        for step in self._taken:
            step.is_possible = not self._is_starved(step)
            if self._faults.has_errors and len(step.gradients) < len(set(step.leaves)):
                step.gradients.clear()  # Its backward pass broke off.
        if steps := [step for step in self._probed + self._taken if step.gradients]:
            # Later, a hook may have changed the terms, for all ranks alike.
            alike = [step for step in self._probed + self._taken[:1] if step.terms]
            with_terms = [step for step in steps if step.terms]
            is_published = has_zoos_losses and not self._is_own
            yield from check_losses(with_terms, alike, world_size, is_published=is_published)
            yield from check_gradients(steps, Wrapping(world_size, finds_unused, self._as_built))
            yield from check_optimised(steps, self._model, self._runner.optimizers.values())

    def _is_starved(self, step: Step) -> bool:
        """Shrunk, a batch may have nothing to learn from. A user's term may be 0 by design."""
        has_zero = any(term.value == 0 for name, term in step.terms.items() if "loss" in name)
        return not step.has_boxes or (has_zero and not self._is_own)

    def _try(self, probe: Probe) -> None:
        step, snapshot = Step(probe.label, probe.odds is Odds.SURE), Snapshot(self._model)
        snapshot.take()
        try:
            self._pass(self._runner.model.unpack(deepcopy(probe.batch)), step)
            self._require_finite(step)
        except Exception as error:
            self._tell(error, probe)
        else:
            self._probed.append(step)
        finally:
            self._model.zero_grad()
            snapshot.restore()

    def _try_full_sizes(self) -> None:
        parts = (getattr(self._model, name, None) for name in ("backbone", "neck"))
        is_own = is_users(self._model) or any(has_users_code(p) for p in parts if p is not None)
        if is_own and self._probing and self._trained_shape:
            for shape in doubtful_shapes(self._model, self._trained_shape, self._probing.shapes):
                with self._faults.tolerated(f"With a picture of {shape[2]}x{shape[1]} pixels."):
                    extract(self._model, shape)

    def _pass(self, batch: dict[str, Any], step: Step) -> None:
        with recorded(self._model, step, tries_each_term=self._is_own and not self._probed):
            with ExitStack() as watching:
                if torch.is_tensor(pictures := batch.get("img")):
                    width, self._trained_shape = pictures.shape[-1], pictures.shape[-3:]
                    watching.enter_context(watching_inputs(self._model, width, self._seen))
                watching.enter_context(watching_targets(self._model, self._seen))
                if self._is_own and self._runner.model.output_device.type == "cpu":
                    watching.enter_context(HostTensors(self._strays, self._seen))
                loss = self._model.train_step(batch, self._runner.optimizer)["loss"]
            loss.backward()

    def _tell(self, error: Exception, probe: Probe) -> None:
        pictures = some_of(dict.fromkeys(picture_names(probe.batch)))
        if probe.odds is Odds.SURE:
            self._faults.crashed(error, f"With {probe.label}: {pictures}.")
        elif not self._faults.is_known(error):
            is_likely = probe.odds is Odds.SOME
            cause = "The pipeline may give one." if is_likely else "This data should give none."
            found = self._faults.describe(error, f"With {probe.label}. {cause}")
            found = replace(found, code="needs-boxes", severity="warning" if is_likely else "note")
            self._seen.setdefault(found.code, replace(found, remedy="Handle the case of no boxes."))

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
