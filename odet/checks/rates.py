"""The learning rate as the hooks really set it."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise

from odet.findings import Finding

_NEGLIGIBLE = 2e-3
_EXCESSIVE = 50


def check_rates(rates: Mapping[int, float], configured: float | None) -> Iterator[Finding]:
    """`rates` has some of the steps. `configured` is given where the user's hooks may change it."""
    remedy = "Check lr_config, and any hook that sets the rate. report.html shows the curve."
    for step, rate in rates.items():
        if not (math.isfinite(rate) and rate >= -1e-12):
            message = f"The rate is {rate:.3g} at step {step + 1:,}."
            yield Finding("bad-rate", "error", "lr_config", message, remedy)
            return
    if len(rates) < 2 or not (peak := max(rates.values())):
        return
    steps = sorted(rates)
    idle = [(a, b) for a, b in pairwise(steps) if max(rates[a], rates[b]) < _NEGLIGIBLE * peak]
    if (share := sum(b - a for a, b in idle) / (steps[-1] - steps[0])) > 0.4:
        message = f"For {share:.0%} of the run, the rate is under 1/500 of its peak, {peak:.3g}."
        yield Finding("bad-rate", "warning", "lr_config", message, remedy)
    elif configured and peak > _EXCESSIVE * configured:
        step = min(step for step in steps if rates[step] > _EXCESSIVE * configured)
        message = f"The rate is {rates[step]:.3g} at step {step + 1:,}, from {configured:.3g}."
        yield Finding("bad-rate", "warning", "lr_config", message, remedy)
