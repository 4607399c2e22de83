import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from odet.reporting.charts import Line, learning_rate_curve, smoothed, trend_chart


@pytest.mark.parametrize(
    ("values", "segments", "first_non_finite"),
    [
        ([0.1], [1], None),
        ([0, 0], [1], None),
        ([0.1, -0.1], [1], None),
        ([5e-324, 0], [1], None),
        ([0.1, math.nan, 0.1, math.inf, 1.7e308], [2], 101),
        ([math.nan], [], 1),
    ],
)
def test_any_learning_rates_can_be_laid_out(values, segments, first_non_finite):
    curve = learning_rate_curve([(100 * n, value) for n, value in enumerate(values)], None)
    paths = [path for plot in curve.plots for _, path in plot.paths]
    assert [path.count("M") for path in paths] == segments
    assert not any("nan" in path or "inf" in path for path in paths)
    assert curve.first_non_finite == first_non_finite
    for plot in curve.plots:
        assert plot.unit == "Steps"
        assert all(0 <= position <= 100 for position, _ in (*plot.x_ticks, *plot.y_ticks))


@given(st.lists(st.floats(), min_size=1, max_size=12), st.sampled_from([1, 5, 70]))
def test_any_losses_can_be_smoothed_and_a_nan_always_shows(values, repeats):
    points = list(enumerate(values * repeats))
    plot = trend_chart("Loss", [Line(points)], len(points), "Steps")
    assert not any("nan" in path or "inf" in path for _, path in plot.paths)
    assert plot.gaps or all(map(math.isfinite, values))


def test_smoothing_does_not_lag_or_spread_a_nan():
    points = [(step, 500.0 - step) for step in range(200)]
    assert smoothed(points)[:190] == points[:190]
    points[50] = 50, math.nan
    assert [step for step, value in smoothed(points) if math.isnan(value)] == [50]
