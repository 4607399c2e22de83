"""An exponential moving average of the weights, which is what gets evaluated and saved."""

from typing import Any

import torch

from odet.config.components import role_classes
from odet.diagnostics.findings import OdetError
from odet.engine.hooks import PRIORITIES, EngineHook
from odet.project.generation import generation


class WeightAverageHook(EngineHook):
    """Between steps, the model holds the average and its `ema_*` buffers hold the trained weights.

    Any hook may therefore evaluate or save at any step. The stock hooks swap only between epochs.
    """

    released_name = "WeightAverage"

    def __init__(self, decay: float) -> None:
        self._decay, self._is_in_model = decay, False

    def register(self, runner: Any) -> None:
        """Both swaps come before the hooks that may look at the weights."""
        runner.register_hook(_SwapOutHook(self), "HIGHEST")
        runner.register_hook(self, PRIORITIES["NORMAL"] - 1)

    def state_dict(self) -> dict[str, Any]:
        return {"is_in_model": self._is_in_model}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._is_in_model = state["is_in_model"]

    def before_run(self, runner: Any) -> None:
        kinds = role_classes("ema hook")
        if stock := next((hook for hook in runner.hooks if isinstance(hook, kinds)), None):
            raise OdetError(
                f"{type(stock).__name__} averages the weights already.",
                code="bad-config",
                where="odet_config.ema_decay",
                remedy="Remove either that hook or ema_decay.",
            )
        model = runner.detector
        tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        saved = model.state_dict().keys()
        self._weights, self._buffers = [], []
        for name, tensor in tensors.items():
            if name in saved and tensor.is_floating_point():
                self._weights.append(tensor)
                self._buffers.append(tensor.detach().clone())
                model.register_buffer(f"ema_{name.replace('.', '_')}", self._buffers[-1])

    @torch.no_grad()
    def after_train_iter(self, runner: Any) -> None:
        if not (runner.is_dry_step or runner.is_accumulating(runner.iter + 1)):
            # The decay starts low, so that the initial weights are soon forgotten.
            decay = min(self._decay, (1 + runner.iter) / (10 + runner.iter))
            torch._foreach_lerp_(self._buffers, self._weights, 1 - decay)
        self.place(in_model=True)

    def place(self, *, in_model: bool) -> None:
        """Put the average into the model, or back into the buffers."""
        if in_model != self._is_in_model:
            self._is_in_model = in_model
            for weight, buffer in zip(self._weights, self._buffers, strict=True):
                weight.data, buffer.data = buffer.data, weight.data


class _SwapOutHook(EngineHook):
    def __init__(self, average: WeightAverageHook) -> None:
        self._average = average

    def before_train_iter(self, runner: Any) -> None:
        self._average.place(in_model=False)

    before_train_epoch = before_train_iter


def holds_average(runner: Any) -> bool:
    """Whether a checkpoint that is saved now has averaged weights as the model's own."""
    # MMCV's hooks swap the average in between epochs, and MMEngine's into every checkpoint.
    is_swapped = runner.is_between_epochs or generation() == 3
    kinds = (WeightAverageHook, *(role_classes("ema hook") if is_swapped else ()))
    return any(isinstance(hook, kinds) for hook in runner.hooks)
