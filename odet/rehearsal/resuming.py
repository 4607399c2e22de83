"""Whether a resumed run is where the saved one was."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from odet.checks.own_code import is_users, names_used_by, place_of
from odet.engine.hooks import EngineHook
from odet.findings import Finding, Severity, some_of

_PRECIOUS = re.compile("best|(^|_)ema|shadow|avg|average|running|moving|queue|bank", re.IGNORECASE)
_MODULE_REMEDY = "Keep all state in parameters and persistent buffers."
HOOK_REMEDY = "Give the hook state_dict() and load_state_dict(state) methods."


class StateRecorder(EngineHook):
    """Sums up the run's state at its first checkpoint, or once it has resumed."""

    def __init__(self, hooks: list[Any]) -> None:
        self._hooks = [hook for hook in hooks if is_users(hook)]
        self.state: dict[str, dict[str, Any]] = {}
        self.places: dict[str, tuple[str, str]] = {}

    def before_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        if not is_best:
            self.after_resume(runner)

    def after_resume(self, runner: Any) -> None:
        if self.state:
            return
        states = {name: one.state_dict()["state"] for name, one in runner.optimizers.items()}
        self.state = {
            "weights": _sums(runner.model.module.state_dict()),
            "optimizer": {"its state": _summary(states)},
            "best score": {"best_score": runner.meta.get("hook_msgs", {}).get("best_score")},
        }
        for part in (*self._hooks, *filter(is_users, runner.model.modules())):
            own = {name: vars(part)[name] for name in names_used_by(part) & vars(part).keys()}
            self.state[type(part).__name__] = _sums(dict(sorted(own.items())))
            remedy = _MODULE_REMEDY if isinstance(part, nn.Module) else HOOK_REMEDY
            self.places[type(part).__name__] = place_of(part), remedy


def _sums(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _summary(value) for name, value in values.items()}


def _summary(value: Any, depth: int = 5) -> Any:
    if isinstance(value, torch.Tensor):
        return repr(float(value.detach().sum()))  # As text, so that NaN equals itself.
    if isinstance(value, nn.Module):
        value = value.state_dict()
    if isinstance(value, Mapping | list | tuple) and depth:
        items = value.values() if isinstance(value, Mapping) else value
        return [_summary(item, depth - 1) for item in items]
    return repr(value) if isinstance(value, int | float) else None


def compare_states(
    saved: StateRecorder, resumed: StateRecorder, *, is_likely: bool
) -> Iterator[Finding]:
    """`is_likely` says that the run is set up to be resumed."""
    for part, before in saved.state.items() if resumed.state else ():
        after = resumed.state.get(part, {})
        if not (lost := [name for name, value in before.items() if after.get(name) != value]):
            continue
        severity: Severity = "warning"
        where, remedy = "model", _MODULE_REMEDY
        if part in saved.places:
            where, remedy = saved.places[part]
            is_precious = any(map(_PRECIOUS.search, (part, *lost)))
            severity = "warning" if is_precious else "note"
        elif part == "optimizer":
            where, remedy = "checkpoint_config", "Leave save_optimizer on."
            severity = "warning" if is_likely else "note"
        message = f"A resumed run does not get back, of {part}: {some_of(lost)}."
        yield Finding("resume-differs", severity, where, message, remedy)


def compare_rates(unbroken: Mapping[int, float], resumed: Mapping[int, float]) -> Iterator[Finding]:
    for step, rate in resumed.items():
        if abs(rate - unbroken.get(step, rate)) > 1e-6 * abs(rate):
            message = f"At step {step + 1:,}, the rate is {unbroken[step]:.3g}, "
            message += f"but {rate:.3g} in a resumed run."
            remedy = f"Compute it from runner.iter or runner.epoch alone. Or: {HOOK_REMEDY}"
            yield Finding("resume-differs", "warning", "lr_config", message, remedy)
            return
