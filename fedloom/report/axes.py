"""Plot axes whose ticks are round numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-300, 1e300


@dataclass(frozen=True)
class Axis:
    """The range of a plot axis, and the label of each tick value."""

    low: float
    high: float
    ticks: dict[float, str]
    logarithmic: bool = False

    def normalise_value(self, value: float) -> float:
        """Map `value` to the interval from 0 (at `low`) to 1 (at `high`), clipping values outside the range."""
        scale = math.log10 if self.logarithmic else float
        return (scale(min(max(value, self.low), self.high)) - scale(self.low)) / (scale(self.high) - scale(self.low))


def build_round_axis(last_round: int) -> Axis:
    """Build an axis from round 0 to `last_round`."""
    step = max(1, round(_choose_tick_step(last_round)))
    return Axis(0, last_round, {tick: f"{tick:,}" for tick in range(0, last_round + 1, step)})


def build_fraction_axis(values: Sequence[float]) -> Axis:
    """Build a percentage axis for `values`.

    It spans at least ten percentage points, so that noise does not look like a trend.
    """
    low = max(0.0, min(*values, max(values) - 0.1))
    return _build_linear_axis(low, max(*values, low + 0.1), ".0%")


def build_magnitude_axis(values: Sequence[float]) -> Axis:
    """Build a linear axis from zero, or a logarithmic one if `values` span more than two orders of magnitude."""
    high = min(max(values), _MAX_MAGNITUDE)
    if high < _MIN_MAGNITUDE:
        return _build_linear_axis(0, 1, "g")
    low = min(high, *(value for value in values if value >= _MIN_MAGNITUDE))
    if high <= 100 * low:
        return _build_linear_axis(0, high, "g")
    min_exponent, max_exponent = math.floor(math.log10(low)), math.ceil(math.log10(high))
    ticks = [
        10.0**exponent
        for exponent in range(min_exponent, max_exponent + 1, math.ceil((max_exponent - min_exponent) / 6))
    ]
    return Axis(10.0**min_exponent, 10.0**max_exponent, {tick: f"{tick:g}" for tick in ticks}, logarithmic=True)


def _build_linear_axis(low: float, high: float, format_spec: str) -> Axis:
    step = _choose_tick_step(high - low)
    ticks = [multiple * step for multiple in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
    return Axis(ticks[0], ticks[-1], {tick: format(tick, format_spec) for tick in ticks})


def _choose_tick_step(span: float) -> float:
    """Return the smallest step of the form (1, 2 or 5) × 10^n that divides `span` into at most six intervals."""
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= span / 6)
