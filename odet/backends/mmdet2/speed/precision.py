"""The optimizer hooks that scale the loss for fp16."""

import warnings
from typing import Any

import torch
from mmcv.runner import (
    HOOKS,
    Fp16OptimizerHook,
    GradientCumulativeFp16OptimizerHook,
    GradientCumulativeOptimizerHook,
    OptimizerHook,
)

from odet.config.components import component_class, is_kind, parameter_names
from odet.config.extras import Extras
from odet.config.sections import Section
from odet.engine.speed.precision import bad_setting, half_type


def asks_for_fp16(root: Section) -> bool:
    hooks = root.sections("optimizer_config")
    is_by_hook = any(is_kind(hook.values, "hook", Fp16OptimizerHook) for hook in hooks)
    return is_by_hook or root.get("fp16") is not None


class _ScalingHook(Fp16OptimizerHook):
    """Only scales the loss. MMCV's hook does so on CUDA alone, and also casts the model."""

    def scale_on(self, device: torch.device) -> None:
        fixed = {"init_scale": self._scale_update_param} if self._scale_update_param else {}
        self.loss_scaler = torch.amp.GradScaler(device.type, **fixed)

    def before_run(self, runner: Any) -> None:
        if saved := runner.meta.get("fp16", {}).get("loss_scaler"):
            self.loss_scaler.load_state_dict(saved)


class _CumulativeScalingHook(GradientCumulativeFp16OptimizerHook, _ScalingHook):
    pass


def amp_optimizer_hook(settings: dict[str, Any], extras: Extras, device: torch.device) -> Any:
    """Build the config's optimizer hook, with a loss scale if the model computes in fp16."""
    needs_scale = half_type(extras, device) == torch.float16
    scaling = {OptimizerHook: _ScalingHook, GradientCumulativeOptimizerHook: _CumulativeScalingHook}
    kind: Any = scaling.get(component_class(settings, "hook"))
    if is_kind(settings, "hook", Fp16OptimizerHook):
        message = f"optimizer_config's {settings['type']} mixes precision already."
        raise bad_setting("amp", message, "Keep either that hook or amp.")
    if not needs_scale:
        return HOOKS.build(settings)
    if kind is None:
        message = f"fp16 needs a loss scale, which {settings['type']} would not apply."
        raise bad_setting("amp_dtype", message, "Choose bf16, which needs none.")
    with warnings.catch_warnings(action="ignore"):  # About the scaler that is replaced below.
        scale = extras.amp_loss_scale or "dynamic"
        hook = HOOKS.build(settings | {"type": kind, "loss_scale": scale})
    hook.scale_on(device)
    return hook


def without_fp16(root: Section) -> None:
    root.drop("fp16")
    for hook in root.sections("optimizer_config"):
        if is_kind(hook.values, "hook", Fp16OptimizerHook):
            accumulates = is_kind(hook.values, "hook", GradientCumulativeOptimizerHook)
            full_precision = GradientCumulativeOptimizerHook if accumulates else OptimizerHook
            hook.set("type", full_precision.__name__)
            for name in hook.values.keys() - parameter_names(full_precision) - {"type"}:
                hook.drop(name)
