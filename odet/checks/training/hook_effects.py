"""Check what the user's hooks do to the model and the optimizer, and whether it lasts."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from odet.checks.context import Context
from odet.checks.records import Monitor
from odet.config.keys import keys
from odet.diagnostics.findings import Finding, some_of
from odet.diagnostics.registry import Code, register_check
from odet.diagnostics.user_code import is_user_code, place_of

_MODEL_MODE = "the model's training mode"
_LEARNING_RATE = "the learning rate"
_SAMPLED_PARAMETERS = 8
_CHANGE_THAT_REPLACES = 0.5
"""As a share of the weights' norm."""


@dataclass
class _Assignment:
    """A value that a hook has set."""

    hook: Any
    value: Any
    has_lasted: bool = False


class HookEffects(Monitor):
    """Compares the learning rate, modes, frozen parameters and weights around each user's hook."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        modules, parameters = self.model.named_modules(), self.model.named_parameters()
        self._modules = {f"the mode of {n}" if n else _MODEL_MODE: m for n, m in modules}
        self._parameters = {f"requires_grad of {n}": p for n, p in parameters}
        self._keys = [_LEARNING_RATE, *self._modules, *self._parameters]
        matrices = [p for p in self.model.parameters() if p.dim() > 1]
        self._sampled = matrices[:: len(matrices) // _SAMPLED_PARAMETERS + 1]
        self._trained_weights: torch.Tensor | None = None
        self._weights_changed_by: Any = None
        self._has_user_hooks = any(map(is_user_code, runner.hooks))
        self._assignments: dict[str, _Assignment] = {}
        self.times_set: Counter[str] = Counter()
        self.undone: dict[str, tuple[_Assignment, int]] = {}
        """With the step by which each was undone."""
        self.left_in_eval_mode: tuple[Any, int] | None = None
        """The first hook that did so, and the step."""
        self.replaced_weights: tuple[Any, int] | None = None

    def before_user_hook(self, hook: Any) -> None:
        self._before_hook = self._state(), self._weights()

    def after_user_hook(self, hook: Any) -> None:
        state, weights = self._before_hook
        if (new_state := self._state()) != state:
            for key, old, new in zip(self._keys, state, new_state, strict=True):
                if old != new:
                    self._assignments[key] = _Assignment(hook, new)
                    self.times_set[key] += 1
        is_optimizer_hook = hasattr(hook, "clip_grads")
        if not (is_optimizer_hook or torch.equal(weights, self._weights())):
            self._weights_changed_by = hook

    def before_step(self) -> None:
        step, assignments = self.runner.iter, self._assignments
        state = dict(zip(self._keys, self._state(), strict=True)) if assignments else {}
        if _MODEL_MODE in assignments and not state[_MODEL_MODE]:
            self.left_in_eval_mode = self.left_in_eval_mode or (assignments[_MODEL_MODE].hook, step)
        for key, assignment in list(assignments.items()):
            if state[key] == assignment.value:
                assignment.has_lasted = True
            else:
                self.undone.setdefault(key, (assignments.pop(key), step))
        if self._weights_changed_by is not None and (trained := self._trained_weights) is not None:
            change = (self._weights() - trained).norm() / trained.norm()
            if not change < _CHANGE_THAT_REPLACES:  # This is true of NaN too.
                self.replaced_weights = self.replaced_weights or (self._weights_changed_by, step)
        self._weights_changed_by = None

    def after_step(self) -> None:
        if self._has_user_hooks:
            self._trained_weights = self._weights()

    def _state(self) -> list[Any]:
        optimizer = next(iter(self.runner.optimizers.values()))
        return [
            optimizer.param_groups[0].get("lr"),
            *(module.training for module in self._modules.values()),
            *(parameter.requires_grad for parameter in self._parameters.values()),
        ]

    def _weights(self) -> torch.Tensor:
        samples = [parameter.detach().flatten()[:64].float() for parameter in self._sampled]
        return torch.cat(samples or [torch.ones(1)])


@register_check(
    stage="train",
    codes={
        "hook-effect/eval-mode": Code(
            "Your hook leaves the model in evaluation mode, so later steps do not train properly.",
            example="A hook that calls `model.eval()` to draw some detections.",
            fix="Call `model.train()` when the hook is done.",
        ),
        "hook-effect/undone": Code(
            "Your hook sets something that the framework then sets back.",
            example="A hook that lowers the learning rate once, which `lr_config` overwrites.",
            fix="Set it again before each epoch or step, after the framework has had its turn.",
        ),
        "hook-effect/replaced-weights": Code(
            "Your hook replaces the weights in the middle of the run, which discards the training.",
            example="A hook that calls `init_weights()` or loads a checkpoint before every epoch.",
            fix="Do it only once, in `before_run`.",
        ),
    },
)
def check_hook_effects(context: Context) -> Iterator[Finding]:
    effects = context.training.monitors[HookEffects]
    if effects.left_in_eval_mode:
        hook, step = effects.left_in_eval_mode
        fault = f"leaves the model in evaluation mode for step {step + 1:,}"
        yield _of_hook("hook-effect/eval-mode", hook, fault, "Call model.train() when it is done.")
    if effects.replaced_weights:
        hook, step = effects.replaced_weights
        fault = f"replaces the trained weights before step {step + 1:,}"
        remedy = "Initialise or load them only once."
        yield _of_hook("hook-effect/replaced-weights", hook, fault, remedy)
    # What a hook sets again and again, it may well mean to last no longer.
    lost = {
        key: (assignment, step)
        for key, (assignment, step) in effects.undone.items()
        if effects.times_set[key] == 1 or (key == _LEARNING_RATE and not assignment.has_lasted)
    }
    if lost and _MODEL_MODE not in effects.times_set:
        assignment, step = next(iter(lost.values()))
        by_model = "model.train(), as frozen_stages and norm_eval say,"
        cause = f"{keys().schedule}'s hook" if _LEARNING_RATE in lost else by_model
        fault = f"sets {some_of(lost, 2)}, but {cause} has undone that by step {step + 1:,}"
        remedy = "Set it again before each epoch or step, after that has run."
        yield _of_hook("hook-effect/undone", assignment.hook, fault, remedy)


def _of_hook(code: str, hook: Any, fault: str, remedy: str) -> Finding:
    return Finding(code, "warning", place_of(hook), f"{type(hook).__name__} {fault}.", remedy)


class OptimizerSteps(Monitor):
    """Follows the gradients, if the optimizer hook is the user's. Dry steps call that hook too."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self.count = 0
        self.kept_old_gradients = self.stepped_without_gradients = False
        self._has_applied_gradients = False
        self._parameters = [p for p in self.model.parameters() if p.requires_grad]
        if is_user_code(runner.optimizer_hook):
            for parameter in self._parameters[-4:]:
                parameter.register_hook(lambda _, p=parameter: self._before_gradient(p))
            for optimizer in runner.optimizers.values():
                optimizer.register_step_pre_hook(self._before_optimizer_step)

    def _before_gradient(self, parameter: torch.Tensor) -> None:
        if self._has_applied_gradients and parameter.grad is not None and parameter.grad.any():
            self.kept_old_gradients = True
        self._has_applied_gradients = False

    def _before_optimizer_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self.count += 1
        self._has_applied_gradients = not self.runner.is_dry_step
        gradients = (p.grad for p in self._parameters if p.grad is not None)
        if self._has_applied_gradients and not any(gradient.any() for gradient in gradients):
            self.stepped_without_gradients = True


@register_check(
    stage="train",
    codes={
        "hook-effect/gradients-not-cleared": Code(
            "Your optimizer hook never clears the gradients, so they add up over the whole run.",
            example="`loss.backward()` and `optimizer.step()`, with no `zero_grad()`.",
            fix="Call `optimizer.zero_grad()` before each backward pass.",
        ),
        "hook-effect/no-gradients": Code(
            "Your optimizer hook steps the optimizer when there are no gradients to apply.",
            example="`loss.backward()`, then `zero_grad()`, then `step()`.",
            fix="Call `zero_grad()`, `backward()` and `step()` in that order.",
        ),
        "hook-effect/no-optimizer-step": Code(
            "Your optimizer hook never steps the optimizer, so the weights never change.",
            example="An `after_train_iter` that ends with `loss.backward()`.",
            fix="Call `runner.optimizer.step()`.",
        ),
    },
)
def check_optimizer_hook(context: Context) -> Iterator[Finding]:
    hook, steps = context.runner.optimizer_hook, context.training.monitors[OptimizerSteps]
    if not is_user_code(hook):
        return

    def finding(code: str, fault: str, remedy: str) -> Finding:
        message = f"{type(hook).__name__} {fault}."
        return Finding(code, "warning", "optimizer_config", message, remedy)

    if steps.kept_old_gradients:
        fault = "does not clear gradients that it has applied"
        yield finding("hook-effect/gradients-not-cleared", fault, "Call zero_grad().")
    if steps.stepped_without_gradients:
        remedy = "The order is zero_grad(), backward(), step()."
        yield finding("hook-effect/no-gradients", "steps the optimizer with no gradients", remedy)
    if context.training.has_finished and not steps.count:
        remedy = "Call runner.optimizer.step()."
        yield finding("hook-effect/no-optimizer-step", "never steps the optimizer", remedy)
