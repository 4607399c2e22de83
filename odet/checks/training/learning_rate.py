"""Check the learning rate as the hooks really set it."""

import math
from collections.abc import Iterator
from itertools import pairwise

from odet.checks.context import Context
from odet.config.keys import keys
from odet.diagnostics.findings import Finding
from odet.diagnostics.registry import Code, register_check
from odet.diagnostics.user_code import is_user_code

_NEGLIGIBLE = 1 / 500
_MOST_SHARE_NEGLIGIBLE = 0.4
_EXCESSIVE = 50


@register_check(
    stage="train",
    codes={
        "bad-rate/invalid": Code(
            "The learning rate becomes negative, infinite or NaN at some step.",
            example="A linear decay that was written for 12 epochs, in a run of 24.",
            fix="Correct `lr_config`, or the hook that sets the learning rate.",
        ),
        "bad-rate/negligible": Code(
            "The learning rate is under 1/500 of its peak for much of the run, which is "
            "then wasted.",
            example='`policy="exp"` with `gamma=0.1`, applied after every epoch.',
            fix="Let the learning rate fall more slowly, or shorten the run.",
        ),
        "bad-rate/excessive": Code(
            "Your hook raises the learning rate to more than 50 times the configured one.",
            example="A hook that multiplies the current learning rate at every step.",
            fix="Compute it from `initial_lr`, and not from its last value.",
        ),
    },
)
def check_learning_rate_curve(context: Context) -> Iterator[Finding]:
    rates = context.training.learning_rates
    for step, rate in rates.items():
        if not (math.isfinite(rate) and rate >= -1e-12):
            message = f"The learning rate is {rate:.3g} at step {step + 1:,}."
            yield Finding("bad-rate/invalid", "error", keys().schedule, message, _remedy())
            return
    if len(rates) < 2 or not (peak := max(rates.values())):
        return
    steps = sorted(rates)
    idle = sum(b - a for a, b in pairwise(steps) if max(rates[a], rates[b]) < _NEGLIGIBLE * peak)
    configured = context.running_config.child(keys().optimizer).get("lr")
    has_user_hooks = any(map(is_user_code, (context.runner, *context.runner.hooks)))
    if (share := idle / (steps[-1] - steps[0])) > _MOST_SHARE_NEGLIGIBLE:
        message = (
            f"For {share:.0%} of the run, the learning rate is under 1/500 of its peak, {peak:.3g}."
        )
        yield Finding("bad-rate/negligible", "warning", keys().schedule, message, _remedy())
    elif has_user_hooks and configured and peak > _EXCESSIVE * configured:
        step = min(step for step in steps if rates[step] > _EXCESSIVE * configured)
        message = (
            f"The learning rate is {rates[step]:.3g} at step {step + 1:,}, "
            f"where the config sets {configured:.3g}."
        )
        yield Finding("bad-rate/excessive", "warning", keys().schedule, message, _remedy())


def _remedy() -> str:
    hooks = "and any hook that sets the learning rate"
    return f"Check {keys().schedule}, {hooks}. report.html shows the curve."
