"""Stand in for the runner's costly work, by repeating what it gave the last time."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import clip_grad_norm_

from odet.engine.checkpoints import portable
from odet.engine.evaluation import Evaluation
from odet.engine.state import stateful_hooks
from odet.rehearsal.tour.casting import Casting, Work
from odet.rehearsal.tour.itinerary import Curtain, Itinerary

_GRADIENT_NORM = 1.0


@dataclass
class Script:
    """The last real results. A resumed run starts with those of the unbroken one."""

    batch: Any = None
    outputs: dict[Work, dict[str, Any]] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    file: Path | None = None


class Understudies:
    """Takes the place of some methods of one runner and its parts."""

    def __init__(
        self,
        runner: Any,
        itinerary: Itinerary,
        casting: Casting,
        script: Script,
        on_crash: Callable[[Exception], None],
    ) -> None:
        self._runner, self._itinerary, self._casting = runner, itinerary, casting
        self._script, self._on_crash = script, on_crash
        self.real_steps = 0
        self.is_all_real = True
        self.unseen_by_workers: set[str] = set()
        """What hooks changed in the data while the real run's workers would have lived on."""
        self._data_changes: set[str] = set()

        runner.train_loader.understudy = self._batches
        if val_loader := runner.loaders.get("val"):
            val_loader.understudy = partial(self._val_batches, val_loader, [])
        _replace(runner.model, "train_step", self._train_step)
        _replace(runner.model, "val_step", self._val_step)
        _replace(runner, "write_checkpoint", self._write_checkpoint)
        for hook in runner.hooks:
            if isinstance(hook, Evaluation):
                _replace(hook, "measure", self._measure)
        for optimizer in runner.optimizers.values():
            optimizer.register_step_pre_hook(self._before_optimizer_step)

    def _batches(self) -> Iterator[Any]:
        runner, script = self._runner, self._script
        for step in self._itinerary.steps(runner):
            runner.is_dry_step = not self._casting.is_real("step", step)
            self._follow_data_changes()
            if not runner.is_dry_step:
                try:
                    with self._itinerary.real_work():
                        script.batch = self._fetch(step)
                except Exception as error:
                    self._go_on_without(error, script.batch)
                self._casting.accept_changes()
            yield deepcopy(script.batch)  # Hooks may change it.

    def _follow_data_changes(self) -> None:
        loader = self._runner.train_loader
        new = {key for key in self._casting.changed if key.startswith("data.")} - self._data_changes
        self._data_changes |= new
        if loader.num_workers and (loader._iterator is not None or not self._runner.by_epoch):
            self.unseen_by_workers |= new

    def _fetch(self, step: int) -> Any:
        loader = self._runner.train_loader
        if self._script.batch is not None:  # Workers have had their test, and are slow to fork.
            return loader.batch_at(step)
        loader.seek([step])
        (batch,) = loader.fetch()
        return batch

    def _val_batches(self, loader: Any, fetched: list[Any]) -> Iterator[Any]:
        if not fetched:
            fetched += loader.fetch()
        return iter(deepcopy(fetched))

    def _train_step(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        runner, step = self._runner, self._itinerary.step
        runner.is_dry_step = not self._casting.is_real("step", step)
        if not runner.is_dry_step:
            try:
                with self._for_real("step"):
                    runner.notify("before_real_step")
                    with self._casting.counters.at(step):
                        outputs = real(*args, **kwargs)
            except Exception as error:
                self._go_on_without(error, self._script.outputs.get("step"))
                runner.is_dry_step = True
            else:
                self.real_steps += 1
                self._script.outputs["step"] = _repeated(outputs)
                return outputs
        self.is_all_real = False
        return _repeated(self._script.outputs["step"])

    def _val_step(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._casting.is_real("val step", self._itinerary.step):
            try:
                with self._for_real("val step"):
                    self._script.outputs["val step"] = _repeated(real(*args, **kwargs))
            except Exception as error:
                self._on_crash(error)
        return _repeated(self._script.outputs.get("val step", {}))

    def _before_optimizer_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._runner.is_dry_step:
            optimizer.zero_grad()  # Without gradients it has nothing to do.
        else:  # The tour skips warm-up, often with random weights. Diverging would be its doing.
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            clip_grad_norm_(parameters, _GRADIENT_NORM)

    def _measure(self, real: Callable[[Any], dict[str, Any]], runner: Any) -> dict[str, Any]:
        if self._casting.is_real("evaluation", self._itinerary.step):
            with self._for_real("evaluation"):
                self._script.metrics = real(runner)
        else:
            self.is_all_real = False
        return copy(self._script.metrics)

    def _write_checkpoint(self, real: Callable[..., None], path: Path, *args: Any) -> None:
        runner, earlier = self._runner, self._script.file
        work: Work = "best save" if runner.is_best(path) else "save"
        if self._casting.is_real(work, self._itinerary.step):
            with self._for_real(work):
                real(path, *args)
        else:
            self.is_all_real = False
            portable(runner.meta, "runner.meta")  # What hooks put there is refused, as ever.
            for name, hook in stateful_hooks(runner.hooks):
                portable(hook.state_dict(), name)
            if earlier and path != earlier:  # A link, so that hooks find a checkpoint there.
                path.unlink(missing_ok=True)
                with suppress(OSError):
                    os.link(earlier, path)
            if not os.path.lexists(path):
                path.touch()
        self._script.file = path

    @contextmanager
    def _for_real(self, work: Work) -> Iterator[None]:
        try:
            with self._itinerary.real_work():
                yield
        finally:  # What has crashed is not tried again either.
            self._casting.was_real(work)

    def _go_on_without(self, error: Exception, substitute: Any) -> None:
        self._on_crash(error)
        if substitute is None:
            raise Curtain


def _replace(owner: Any, name: str, understudy: Callable[..., Any]) -> None:
    """The understudy gets the real method as its first argument."""
    setattr(owner, name, partial(understudy, getattr(owner, name)))


def _repeated(outputs: Any) -> Any:
    """A step's outputs without their graph. A backward pass from them does nothing."""
    if not isinstance(outputs, dict):
        return outputs
    return {
        name: value.detach().clone().requires_grad_(value.requires_grad)
        if isinstance(value, torch.Tensor)
        else copy(value)
        for name, value in outputs.items()
    }
