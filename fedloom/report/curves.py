"""Line plots over rounds, as SVG for a file of its own or for an HTML page."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

from markupsafe import Markup

from fedloom.common.formatting import truncate_text
from fedloom.report.axes import Axis, build_fraction_axis, build_magnitude_axis, build_round_axis
from fedloom.report.rendering import render_template

BLUE, RED, GREY = "#2563b0", "#cf3f2e", "#566070"
COLOURS = (BLUE, "#e08a00", "#14936f", RED, "#8a5cc7", "#3fb1d8", "#d9699f", "#7a5c3a", "#8c9a1c")
DASHES = ("none", "6 4", "1.5 3.5", "9 3 2 3")

_MARGIN_LEFT, _MARGIN_RIGHT, _MARGIN_TOP, _MARGIN_BOTTOM = 68, 16, 26, 44
_LEGEND_ROW_HEIGHT, _CHARACTER_WIDTH = 20, 6.8


@dataclass(frozen=True)
class Line:
    """One data series, and its style."""

    label: str = ""
    samples: Iterable[tuple[int, float | None]] = ()
    """Pairs of round number and value. Several values for one round are drawn as their mean and a range band."""
    colour: str = BLUE
    dash: str = DASHES[0]


@dataclass(frozen=True)
class Panel:
    """One plot in a figure. `attack_start` is the first round of the shaded attack period."""

    lines: Sequence[Line]
    title: str = ""
    attack_start: int | None = None


class _Point(NamedTuple):
    round_number: float
    mean: float
    low: float
    high: float


def render_figure(
    rows: Sequence[Sequence[Panel]],
    y_label: str,
    *,
    as_percent: bool,
    size: tuple[int, int] = (470, 280),
    legend_lines: Sequence[Line] = (),
) -> Markup | None:
    """Render a grid of panels as SVG, or return None if no line has a value.

    Each panel measures `size` pixels, and the panels of a row share their axes. The legend lists `legend_lines`, or by
    default the lines that have values.
    """
    width, height = size
    points = [[[_downsample_line(line, width // 2) for line in panel.lines] for panel in row] for row in rows]
    lines = (line for row in rows for panel in row for line in panel.lines)
    if not (visible_lines := list(compress(lines, (line for row in points for panel in row for line in panel)))):
        return None
    figure_width = width * max(map(len, rows))
    legend = list(_layout_legend(legend_lines or visible_lines, figure_width))
    legend_height = legend[-1]["y"] + _LEGEND_ROW_HEIGHT // 2 if legend else 0
    plot_size = (width - _MARGIN_LEFT - _MARGIN_RIGHT, height - _MARGIN_TOP - _MARGIN_BOTTOM)
    panels = []
    for row_index, (row, row_points) in enumerate(zip(rows, points, strict=True)):
        all_points = [point for panel in row_points for line in panel for point in line]
        x_axis = build_round_axis(math.ceil(max((point.round_number for point in all_points), default=1)))
        bounds = [bound for point in all_points for bound in (point.low, point.high)] or [0.0]
        y_axis = build_fraction_axis(bounds) if as_percent else build_magnitude_axis(bounds)
        for column_index, (panel, curves) in enumerate(zip(row, row_points, strict=True)):
            origin = (column_index * width + _MARGIN_LEFT, legend_height + row_index * height + _MARGIN_TOP)
            panels.append(
                {
                    "origin": origin,
                    "is_first_column": column_index == 0,
                    **_layout_panel(panel, curves, x_axis, y_axis, plot_size),
                }
            )
    figure_size = (figure_width, legend_height + len(rows) * height)
    return render_template(
        "figure.svg", figure_size=figure_size, plot_size=plot_size, panels=panels, legend=legend, y_label=y_label
    )


def _downsample_line(line: Line, max_points: int) -> list[_Point]:
    """Reduce `line` to at most `max_points` points, each with the mean and range of a bin of adjacent rounds."""
    finite_samples = [
        (round_number, value) for round_number, value in line.samples if value is not None and math.isfinite(value)
    ]
    bin_size = math.ceil(max((round_number for round_number, _ in finite_samples), default=1) / max_points)
    bins = defaultdict(list)
    for round_number, value in finite_samples:
        bins[(round_number - 1) // bin_size].append((round_number, value))
    points = []
    for _, samples in sorted(bins.items()):
        round_numbers, values = zip(*samples, strict=True)
        points.append(
            _Point(max(round_numbers), sum(value / len(samples) for value in values), min(values), max(values))
        )
    return points


def _layout_panel(
    panel: Panel, points_by_line: list[list[_Point]], x_axis: Axis, y_axis: Axis, plot_size: tuple[int, int]
) -> dict[str, Any]:
    """Compute the pixel coordinates and labels that `figure.svg` needs for `panel`."""

    def to_x_pixel(round_number: float) -> str:
        return f"{x_axis.normalise_value(round_number) * plot_size[0]:.1f}"

    def to_y_pixel(value: float) -> str:
        return f"{(1 - y_axis.normalise_value(value)) * plot_size[1]:.1f}"

    curves = []
    for line, points in zip(panel.lines, points_by_line, strict=True):
        outline = [(point.round_number, point.high) for point in points]
        outline += [(point.round_number, point.low) for point in reversed(points)]
        band = (
            [(to_x_pixel(round_number), to_y_pixel(value)) for round_number, value in outline]
            if any(point.low < point.high for point in points)
            else []
        )
        if points:
            curves.append(
                {
                    "line": line,
                    "band": band,
                    "mean": [(to_x_pixel(point.round_number), to_y_pixel(point.mean)) for point in points],
                }
            )
    attack_start = panel.attack_start
    return {
        "title": truncate_text(panel.title, int((plot_size[0] + _MARGIN_LEFT) / _CHARACTER_WIDTH)),
        "curves": curves,
        "x_ticks": [(to_x_pixel(tick), label) for tick, label in x_axis.ticks.items()],
        "y_ticks": [(to_y_pixel(tick), label) for tick, label in y_axis.ticks.items()],
        "logarithmic": y_axis.logarithmic,
        "attack_x": x_axis.normalise_value(attack_start - 0.5) * plot_size[0]
        if attack_start and attack_start <= x_axis.high
        else None,
    }


def _layout_legend(lines: Iterable[Line], width: int) -> Iterator[dict[str, Any]]:
    """Yield the position of each labelled line's legend entry, wrapping at `width` pixels."""
    x, y = float(_MARGIN_LEFT), _LEGEND_ROW_HEIGHT * 3 // 4
    for line in lines:
        if label := truncate_text(line.label, 60):
            entry_width = 44 + _CHARACTER_WIDTH * len(label)
            if x > _MARGIN_LEFT and x + entry_width > width:
                x, y = _MARGIN_LEFT, y + _LEGEND_ROW_HEIGHT
            yield {"line": line, "label": label, "x": round(x), "y": y}
            x += entry_width
