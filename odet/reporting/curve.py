"""Lay out a learning-rate curve. The browser draws it, as `curve.html` says."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

Point = tuple[float, float]
Tick = tuple[float, str]
"""A place, in percent from the left or the top, and its label."""

_MOST_INTERVALS = 6
_EARLY = 0.15  # A peak within this share of the run is too close to the axis to be seen.
_LARGEST = 1e300


@dataclass(frozen=True)
class Plot:
    title: str
    unit: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    path: str
    """In percent of the plot, with a gap where the rate is not finite."""


@dataclass(frozen=True)
class Curve:
    plots: list[Plot]
    landmarks: dict[str, float]
    first_non_finite: int | None
    """A step, counted from 1."""


def lay_out(rates: Sequence[tuple[int, float]], steps_per_epoch: int | None) -> Curve:
    """`rates` must not be empty. Its steps count from 0."""
    points: list[Point] = sorted(rates, key=lambda point: point[0])
    finite = [point for point in points if _is_finite(point)]
    broken = next((int(point[0]) + 1 for point in points if not _is_finite(point)), None)
    if not finite:
        return Curve([], {}, broken)
    steps = points[-1][0] + 1
    peak_step, peak = max(finite, key=lambda point: point[1])
    plots = [_plot("The whole run", points, steps, steps_per_epoch)]
    if 0 < peak_step < _EARLY * steps:
        end = 2 * peak_step
        plots.append(_plot("Warm-up", _up_to(points, end), end, None))
    return Curve(plots, {"First": points[0][1], "Highest": peak, "Last": points[-1][1]}, broken)


def _is_finite(point: Point) -> bool:
    return abs(point[1]) < _LARGEST  # An axis needs some room above it.


def _up_to(points: list[Point], end: float) -> list[Point]:
    kept = [point for point in points if point[0] <= end]
    (before, old), (after, new) = kept[-1], points[len(kept)]
    return [*kept, (end, old + (new - old) * (end - before) / (after - before))]


def _plot(title: str, points: list[Point], steps: float, steps_per_epoch: int | None) -> Plot:
    values = [point[1] for point in points if _is_finite(point)]
    low, high = min(0, *values), max(0, *values)
    rise = _round_interval(high - low if high - low > 1 / _LARGEST else 1)
    first = math.floor(low / rise)
    last = max(math.ceil(high / rise - 1e-9), first + 1)

    def top(rate: float) -> float:
        return 100 * (last - rate / rise) / (last - first)

    stretches = (stretch for is_drawn, stretch in groupby(points, _is_finite) if is_drawn)
    path = "".join(
        # "h0" makes a dot of a point that stands alone.
        f"M{' '.join(f'{100 * step / steps:.2f},{top(rate):.2f}' for step, rate in stretch)}h0"
        for stretch in stretches
    )
    length = steps / (steps_per_epoch or 1)
    stride = max(round(_round_interval(length)), 1)
    return Plot(
        title,
        "Epochs" if steps_per_epoch else "Steps",
        [(100 * n / length, _brief(n)) for n in range(0, math.floor(length) + 1, stride)],
        [(top(n * rise), f"{n * rise:.3g}") for n in range(first, last + 1)],
        path,
    )


def _round_interval(span: float) -> float:
    least = span / _MOST_INTERVALS
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)


def _brief(count: int) -> str:
    if count >= 10**6:
        return f"{count / 10**6:g}M"
    return f"{count / 1000:g}k" if count >= 1000 else str(count)
