"""Lay out line charts, including those of a learning-rate schedule. `chart.html` draws them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean

Point = tuple[float, float]
Tick = tuple[float, str]
"""A position, in percent from the left or the top, and its label."""

_MAX_INTERVALS = 6
_MAX_POINTS = 300  # Per line.
_SMOOTHED_SHARE = 0.08  # Of a line's points, in each average.
_SPIKE = 3  # Times the 95th percentile.
_MAX_VALUE = 1e300  # Beyond it, the next tick of an axis could overflow.
_WARM_UP_SHARE = 0.15  # A warm-up within this share of the run gets a chart of its own.


@dataclass(frozen=True)
class Line:
    points: Sequence[Point]
    name: str = ""
    colour: str | None = None
    is_faint: bool = False
    """Whether it is the noise behind a smoothed line."""
    marked: Point | None = None
    """A point to ring, such as the best."""


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    paths: list[tuple[Line, str]]
    """Each line's SVG path, in percent of the chart, with gaps where a value is not finite."""
    rings: list[tuple[Line, Point]]
    """Where each marked point is, in percent from the left and the top."""
    gaps: list[tuple[float, float]]
    """Where a line is not finite: the left edge and the width of each stretch, in percent."""
    note: str = ""


def _is_finite(point: Point) -> bool:
    return abs(point[1]) < _MAX_VALUE


def chart(
    title: str, lines: Sequence[Line], end: float, unit: str, *, whole_ticks: bool = True
) -> Chart:
    """The x axis runs from 0 to `end`. With `whole_ticks`, its ticks are whole numbers."""
    values = [point[1] for line in lines for point in line.points if _is_finite(point)]
    low, high = min([0, *values]), max([0, *values])
    y_stride = _round_interval(high - low if high - low > 1 / _MAX_VALUE else 1)
    first = math.floor(low / y_stride)
    last = max(math.ceil(high / y_stride - 1e-9), first + 1)

    def top(value: float) -> float:
        return 100 * (last - value / y_stride) / (last - first)

    def path(line: Line) -> str:
        segments = (segment for is_drawn, segment in groupby(line.points, _is_finite) if is_drawn)
        return "".join(
            # "h0" makes a dot of a point that stands alone.
            f"M{' '.join(f'{100 * x / end:.2f},{top(y):.2f}' for x, y in segment)}h0"
            for segment in segments
        )

    x_stride = max(round(_round_interval(end)), 1) if whole_ticks else _round_interval(end)
    x_ticks = (n * x_stride for n in range(math.floor(end / x_stride + 1e-9) + 1))
    return Chart(
        title,
        unit,
        [(100 * x / end, _brief(x)) for x in x_ticks],
        [(top(n * y_stride), f"{n * y_stride:.3g}") for n in range(first, last + 1)],
        [(line, path(line)) for line in lines],
        [
            (line, (100 * line.marked[0] / end, top(line.marked[1])))
            for line in lines
            if line.marked
        ],
        sorted({(100 * x / end, 100 * width / end) for line in lines for x, width in _gaps(line)}),
    )


def _gaps(line: Line) -> Iterator[tuple[float, float]]:
    for is_drawn, segment in groupby(line.points, _is_finite):
        if not is_drawn:
            xs = [x for x, _ in segment]
            yield xs[0], xs[-1] - xs[0]


def thinned(points: Sequence[Point]) -> list[Point]:
    """Average neighbours, so that few enough points remain. One NaN makes its group NaN."""
    size = math.ceil(len(points) / _MAX_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), sum(y for _, y in group) / len(group)) for group in groups]


def smoothed(points: Sequence[Point]) -> list[Point]:
    """A centred moving average, which does not lag. It neither hides nor spreads a NaN."""
    reach = int(len(points) * _SMOOTHED_SHARE / 2)

    def average(index: int) -> float:
        # The window narrows at the start, where the loss falls steeply and would be understated.
        window = points[max(index - reach, 0) : index + min(reach, index) + 1]
        return fmean(point[1] for point in window if _is_finite(point))

    return [
        (point[0], average(index)) if _is_finite(point) else point
        for index, point in enumerate(points)
    ]


def trend_chart(title: str, lines: Sequence[Line], end: float, unit: str) -> Chart:
    """Each line smoothed, over its faint self. Spikes are cut off, or they would flatten it."""
    peak = max((p[1] for line in lines for p in line.points if _is_finite(p)), default=0)
    lines = [replace(line, points=thinned(line.points)) for line in lines]
    finite = sorted(point[1] for line in lines for point in line.points if _is_finite(point))
    usual = finite[int(len(finite) * 0.95)] if finite else 0
    ceiling = _SPIKE * usual if usual > 0 else math.inf
    faint, trends = [], []
    for line in lines:
        cut = [(x, min(y, ceiling) if _is_finite((x, y)) else y) for x, y in line.points]
        if (trend := smoothed(cut)) != cut:
            faint.append(replace(line, points=cut, is_faint=True))
        trends.append(replace(line, points=trend))
    is_cut = bool(finite) and finite[-1] > ceiling
    note = f"Values above {ceiling:.3g} are cut off. They reach {peak:.3g}." if is_cut else ""
    return replace(chart(title, faint + trends, end, unit), note=note)


def _round_interval(span: float) -> float:
    """The smallest of 1, 2, 5, 10, 20 and so on that divides `span` into few enough intervals."""
    least = span / _MAX_INTERVALS
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)


def _brief(count: float) -> str:
    if count >= 10**6:
        return f"{count / 10**6:g}M"
    return f"{count / 1000:g}k" if count >= 1000 else f"{count:g}"


@dataclass(frozen=True)
class LearningRateCurve:
    plots: list[Chart]
    key_values: dict[str, float]
    """The first, the highest and the last learning rate, by title."""
    first_non_finite: int | None
    """A step, counted from 1."""


def learning_rate_curve(
    learning_rates: Sequence[tuple[int, float]], steps_per_epoch: int | None
) -> LearningRateCurve:
    """Chart pairs of a step, counted from 0, and its learning rate. There must be at least one."""
    points: list[Point] = sorted(learning_rates, key=lambda point: point[0])
    finite = [point for point in points if _is_finite(point)]
    non_finite = next((int(point[0]) + 1 for point in points if not _is_finite(point)), None)
    if not finite:
        return LearningRateCurve([], {}, non_finite)
    steps, unit = points[-1][0] + 1, steps_per_epoch or 1
    peak_step, peak = max(finite, key=lambda point: point[1])
    whole = Line([(step / unit, value) for step, value in points])
    plots = [
        chart("The whole run", [whole], steps / unit, "Epochs" if steps_per_epoch else "Steps")
    ]
    if 0 < peak_step < _WARM_UP_SHARE * steps:
        end = 2 * peak_step
        plots.append(chart("Warm-up", [Line(_up_to(points, end))], end, "Steps"))
    key_values = {"First": points[0][1], "Highest": peak, "Last": points[-1][1]}
    return LearningRateCurve(plots, key_values, non_finite)


def _up_to(points: list[Point], end: float) -> list[Point]:
    """The points up to `end`, and one that is interpolated at `end`."""
    kept = [point for point in points if point[0] <= end]
    (before, old), (after, new) = kept[-1], points[len(kept)]
    return [*kept, (end, old + (new - old) * (end - before) / (after - before))]
