"""Check that a resumed run goes on exactly where the saved one was."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from odet.checks.context import Context
from odet.checks.records import StatePart, StateSummary
from odet.config.keys import keys
from odet.diagnostics.findings import Finding, Severity, some_of
from odet.diagnostics.registry import Code, register_check
from odet.diagnostics.user_code import is_user_code, names_used_by, place_of
from odet.flags import on_odps

# An attribute with such a name holds something that a run cannot do without.
_IMPORTANT = re.compile("best|(^|_)ema|shadow|avg|average|running|moving|queue|bank", re.IGNORECASE)
_MODULE_REMEDY = "Keep all state in parameters and persistent buffers."
_HOOK_REMEDY = "Give the hook state_dict() and load_state_dict(state) methods."


def summarise_state(runner: Any) -> StateSummary:
    """A few numbers for each part of a run's state, which are enough to compare two runs."""
    optimizers = {name: one.state_dict()["state"] for name, one in runner.optimizers.items()}
    best = runner.best.get("best_score")
    summary = {
        "weights": StatePart(_summaries(_distinct_weights(runner.detector))),
        "optimizer": StatePart({"its state": _summary(optimizers)}),
        "best metric": StatePart({"best_score": best}),
    }
    for owner in filter(is_user_code, (*runner.hooks, *runner.model.modules())):
        names = sorted(names_used_by(owner) & vars(owner).keys())
        values = _summaries({name: vars(owner)[name] for name in names})
        summary[type(owner).__name__] = StatePart(
            values, place_of(owner), isinstance(owner, nn.Module)
        )
    return summary


def _distinct_weights(model: nn.Module) -> dict[str, Any]:
    """Each under one name. A model may give a layer a second name only when it is first called."""
    weights = model.state_dict(keep_vars=True)
    first = {id(tensor): name for name, tensor in reversed(weights.items())}
    return {name: tensor for name, tensor in weights.items() if first[id(tensor)] == name}


def _summaries(values: Mapping[str, Any]) -> dict[str, Any]:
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


def _will_resume(context: Context) -> bool:
    return on_odps() or bool(context.config.get("auto_resume"))


@register_check(
    stage="resume",
    codes={
        "resume-crash": Code(
            "The run works from the start, but crashes once it is resumed. This is an error with "
            "`--auto-resume` or `ODPS=1`, and otherwise a warning.",
            example="A hook that creates an attribute in epoch 1, and uses it in later epochs.",
            fix="Give the hook `state_dict()` and `load_state_dict(state)` methods.",
        )
    },
)
def check_resume_does_not_crash(context: Context) -> Iterator[Finding]:
    if crash := context.resuming.crash:
        rebuilt = "Build all layers and parameter groups before the run, and keep them."
        yield Finding(
            "resume-crash",
            "error" if _will_resume(context) else "warning",
            crash.where,
            f"An unbroken run works, but a resumed one crashes.\n{crash.message}",
            rebuilt if context.resuming.crashed_on_last_checkpoint else _HOOK_REMEDY,
        )


@register_check(
    stage="resume",
    codes={
        "resume-differs/model": Code(
            "A resumed run has other weights, or another best metric, than the run that was saved.",
            example="A hook that loads pretrained weights in `before_train_epoch`.",
            fix="Keep all state in parameters and persistent buffers, and overwrite none of it.",
        ),
        "resume-differs/optimizer": Code(
            "A resumed run starts its optimizer afresh. This is a note unless the run is set up to "
            "be resumed.",
            example="`checkpoint_config = dict(save_optimizer=False)`",
            fix="Leave `save_optimizer` on.",
        ),
        "resume-differs/attribute": Code(
            "A resumed run loses an attribute of your hook or module. This is a note unless its "
            "name suggests an average, a queue or a best value.",
            example="`self.best_map`, in a hook that has no `state_dict`.",
            fix="Give a hook `state_dict()` and `load_state_dict(state)`. In a module, "
            "use a buffer.",
        ),
    },
)
def check_resumed_state(context: Context) -> Iterator[Finding]:
    record = context.resuming
    if record.crash or not record.resumed_state:
        return
    for owner, saved in record.saved_state.items():
        resumed = record.resumed_state.get(owner, StatePart({})).values
        if not (
            lost := [name for name, value in saved.values.items() if resumed.get(name) != value]
        ):
            continue
        severity: Severity = "warning"
        code, where, remedy = "resume-differs/model", "model", _MODULE_REMEDY
        if saved.place is not None:
            code, where = "resume-differs/attribute", saved.place
            remedy = _MODULE_REMEDY if saved.is_module else _HOOK_REMEDY
            severity = "warning" if any(map(_IMPORTANT.search, (owner, *lost))) else "note"
        elif owner == "optimizer":
            code, where = "resume-differs/optimizer", keys().checkpoint
            remedy = "Leave save_optimizer on."
            severity = "warning" if _will_resume(context) else "note"
        message = f"A resumed run loses this part of the {owner}: {some_of(lost)}."
        yield Finding(code, severity, where, message, remedy)


@register_check(
    stage="resume",
    codes={
        "resume-differs/learning-rate": Code(
            "A resumed run has another learning rate than the unbroken run has at the same step.",
            example="A hook that counts its own calls, and sets the learning rate from that count.",
            fix="Compute the learning rate from `runner.iter` or `runner.epoch` alone.",
        )
    },
)
def check_resumed_learning_rate(context: Context) -> Iterator[Finding]:
    record = context.resuming
    for step, rate in () if record.crash else record.resumed_learning_rates.items():
        unbroken = record.learning_rates.get(step, rate)
        if abs(rate - unbroken) > 1e-6 * abs(rate):
            message = (
                f"At step {step + 1:,}, the learning rate is {unbroken:.3g}, "
                f"but {rate:.3g} in a resumed run."
            )
            remedy = f"Compute it from runner.iter or runner.epoch alone. Or: {_HOOK_REMEDY}"
            yield Finding(
                "resume-differs/learning-rate", "warning", keys().schedule, message, remedy
            )
            return
