"""Whether gradients are applied, and then cleared."""

from collections.abc import Iterator
from typing import Any

import torch

from odet.findings import Finding


class Updates:
    """For an optimizer hook of the user's, which dry steps call too."""

    def __init__(self, runner: Any) -> None:
        self._runner, self._name = runner, type(runner.optimizer_hook).__name__
        self._steps = 0
        self._faults: dict[str, str] = {}
        self._is_applied = False
        self._parameters = [p for p in runner.model.parameters() if p.requires_grad]
        for parameter in self._parameters[-4:]:
            parameter.register_hook(lambda _, p=parameter: self._before_gradient(p))
        for optimizer in runner.optimizers.values():
            optimizer.register_step_pre_hook(self._before_update)

    def _before_gradient(self, parameter: torch.Tensor) -> None:
        if self._is_applied and parameter.grad is not None and parameter.grad.any():
            self._faults["does not clear gradients that it has applied"] = "Call zero_grad()."
        self._is_applied = False

    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._steps += 1
        self._is_applied = not self._runner.is_dry_step
        gradients = (p.grad for p in self._parameters if p.grad is not None)
        if self._is_applied and not any(gradient.any() for gradient in gradients):
            remedy = "The order is zero_grad(), backward(), step()."
            self._faults["steps the optimizer with no gradients"] = remedy

    def findings(self, *, is_whole_run: bool) -> Iterator[Finding]:
        if is_whole_run and not self._steps:
            self._faults["never steps the optimizer"] = "Call runner.optimizer.step()."
        for fault, remedy in self._faults.items():
            yield Finding(
                "hook-effect", "warning", "optimizer_config", f"{self._name} {fault}.", remedy
            )
