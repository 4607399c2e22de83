"""A rehearsal's learning-rate curve."""

from collections.abc import Sequence
from dataclasses import dataclass

from odet.reporting.charts import Chart, Line, Point, chart, is_finite

_EARLY = 0.15  # A peak within this share of the run is too close to the axis to be seen.


@dataclass(frozen=True)
class Curve:
    plots: list[Chart]
    landmarks: dict[str, float]
    first_non_finite: int | None
    """A step, counted from 1."""


def lay_out(rates: Sequence[tuple[int, float]], steps_per_epoch: int | None) -> Curve:
    """`rates` must not be empty. Its steps count from 0."""
    points: list[Point] = sorted(rates, key=lambda point: point[0])
    finite = [point for point in points if is_finite(point)]
    broken = next((int(point[0]) + 1 for point in points if not is_finite(point)), None)
    if not finite:
        return Curve([], {}, broken)
    steps, unit = points[-1][0] + 1, steps_per_epoch or 1
    peak_step, peak = max(finite, key=lambda point: point[1])
    whole = Line([(step / unit, rate) for step, rate in points])
    plots = [
        chart("The whole run", [whole], steps / unit, "Epochs" if steps_per_epoch else "Steps")
    ]
    if 0 < peak_step < _EARLY * steps:
        end = 2 * peak_step
        plots.append(chart("Warm-up", [Line(_up_to(points, end))], end, "Steps"))
    return Curve(plots, {"First": points[0][1], "Highest": peak, "Last": points[-1][1]}, broken)


def _up_to(points: list[Point], end: float) -> list[Point]:
    kept = [point for point in points if point[0] <= end]
    (before, old), (after, new) = kept[-1], points[len(kept)]
    return [*kept, (end, old + (new - old) * (end - before) / (after - before))]
