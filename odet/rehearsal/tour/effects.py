"""What the user's hooks do to the model and the optimizer, and whether it lasts."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from odet.checks.own_code import place_of
from odet.engine.hooks import EngineHook
from odet.findings import Finding, some_of

_MODE = "the model's training mode"
_RATE = "the rate"
_SAMPLED_PARAMETERS = 8
_REPLACED = 0.5


@dataclass
class _Intent:
    hook: Any
    value: Any
    has_held: bool = False


class HookEffects(EngineHook):
    """Must run after the user's hooks."""

    def __init__(self, runner: Any) -> None:
        self._runner, model = runner, runner.model.module
        self._modules = {f"the mode of {n}" if n else _MODE: m for n, m in model.named_modules()}
        self._parameters = {f"requires_grad of {n}": p for n, p in model.named_parameters()}
        self._keys = [_RATE, *self._modules, *self._parameters]
        matrices = [p for p in model.parameters() if p.dim() > 1]
        self._sampled = matrices[:: len(matrices) // _SAMPLED_PARAMETERS + 1]
        self._trained: torch.Tensor | None = None
        self._weights_changer: Any = None
        self._intents: dict[str, _Intent] = {}
        self._times_set: Counter[str] = Counter()
        self._undone: dict[str, tuple[_Intent, int]] = {}
        self._findings: dict[str, Finding] = {}

    @contextmanager
    def of(self, hook: Any) -> Iterator[None]:
        """Around a call of one of the user's."""
        before, weights = self._state(), self._weights()
        yield
        if (after := self._state()) != before:
            for key, old, new in zip(self._keys, before, after, strict=True):
                if old != new:
                    self._intents[key] = _Intent(hook, new)
                    self._times_set[key] += 1
        if not torch.equal(weights, self._weights()) and not hasattr(hook, "clip_grads"):
            self._weights_changer = hook

    def before_train_iter(self, runner: Any) -> None:
        state = dict(zip(self._keys, self._state(), strict=True)) if self._intents else {}
        if _MODE in self._intents and not state[_MODE]:
            fault = f"leaves the model in evaluation mode for step {runner.iter + 1:,}"
            self._add(self._intents[_MODE].hook, fault, "Call model.train() when it is done.")
        for key, intent in list(self._intents.items()):
            if state[key] == intent.value:
                intent.has_held = True
            else:
                self._undone.setdefault(key, (self._intents.pop(key), runner.iter))
        if self._weights_changer is not None and self._trained is not None:
            self._judge_weights(runner.iter)
        self._weights_changer = None

    def after_train_iter(self, runner: Any) -> None:
        self._trained = self._weights()

    def findings(self) -> Iterator[Finding]:
        # What a hook sets again and again, it may well mean to last no longer.
        lost = {
            key: (intent, step)
            for key, (intent, step) in self._undone.items()
            if self._times_set[key] == 1 or (key == _RATE and not intent.has_held)
        }
        if lost and _MODE not in self._times_set:
            intent, step = next(iter(lost.values()))
            undoer = (
                "lr_config's hook"
                if _RATE in lost
                else "model.train(), as frozen_stages and norm_eval say,"
            )
            fault = f"sets {some_of(lost, 2)}, but {undoer} has undone that by step {step + 1:,}"
            self._add(intent.hook, fault, "Set it again before each epoch or step, after that.")
        yield from self._findings.values()

    def _judge_weights(self, step: int) -> None:
        assert self._trained is not None
        change = (self._weights() - self._trained).norm() / self._trained.norm()
        if not change < _REPLACED:
            fault = f"replaces the trained weights before step {step + 1:,}"
            self._add(self._weights_changer, fault, "Initialise or load them only once.")

    def _state(self) -> list[Any]:
        optimizer = next(iter(self._runner.optimizers.values()))
        return [
            optimizer.param_groups[0].get("lr"),
            *(module.training for module in self._modules.values()),
            *(parameter.requires_grad for parameter in self._parameters.values()),
        ]

    def _weights(self) -> torch.Tensor:
        return torch.cat(
            [p.detach().flatten()[:64].float() for p in self._sampled] or [torch.ones(1)]
        )

    def _add(self, hook: Any, fault: str, remedy: str) -> None:
        message = f"{type(hook).__name__} {fault}."
        self._findings.setdefault(
            remedy, Finding("hook-effect", "warning", place_of(hook), message, remedy)
        )
