"""A grid of line plots for many jobs, with the mean and range over seeds."""

import colorsys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

from markupsafe import Markup

from fedloom.common.formatting import format_setting
from fedloom.metrics.results import Result, get_job_value
from fedloom.report.curves import COLOURS, DASHES, GREY, Line, Panel, render_figure

Run = tuple[Mapping[str, Any], Result]
"""The settings that distinguish a result from the others, and that result. A key need not be a job setting."""

METRIC_TITLES = {
    "accuracy": "Accuracy",
    "backdoor_accuracy": "Backdoor accuracy",
    "similarity_variance": "Similarity variance",
    "weight_divergence": "Weight divergence",
}
FRACTION_METRICS = ("accuracy", "backdoor_accuracy")

_LABEL_FORMATS = {"pool.alpha": "α = {}", "data.beta": "β = {}", "data.dataset": "{}"}
_MAX_COLUMNS = 3


def grid_figure(
    runs: Sequence[Run],
    measure: str = "accuracy",
    *,
    colour: str | None = None,
    dash: str | None = None,
    column: str | None = None,
) -> Markup | None:
    """Render `measure` for all `runs` as the text of an SVG file, or return None if no run has that measure.

    `colour`, `dash` and `column` each name a settings key. Those left at None are chosen among the keys that vary, and
    the remaining varied keys define the rows.
    """
    unassigned_keys = [key for key in _find_varied_keys(runs) if key not in (colour, dash, column)]
    dash = dash or _pop_first_key(
        unassigned_keys, "pool.labels" if "pool.alpha" in (*unassigned_keys, colour) else None
    )
    column = column or _pop_first_key(unassigned_keys, "data.beta" if len(unassigned_keys) > 1 or colour else None)
    colour = colour or _pop_first_key(unassigned_keys, "pool.alpha", *reversed(unassigned_keys))
    column = column or _pop_first_key(unassigned_keys, *reversed(unassigned_keys))

    def list_labels(key: str | None) -> list[str]:
        values = [_get_setting(run, key) for run in runs] if key else []
        if all(isinstance(value, int | float) for value in values):
            values.sort(reverse=key == "pool.labels")
        return list(dict.fromkeys(_format_label(key, value) for value in values)) or [""]

    colours = _assign_colours(list_labels(colour))
    dashes = dict(zip(list_labels(dash), cycle(DASHES)))
    column_labels = list_labels(column)
    rows: dict[str, dict[tuple[str, ...], list[Result]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        line_key = tuple(_format_label(key, _get_setting(run, key)) if key else "" for key in (column, colour, dash))
        row_label = _join_labels(_format_label(key, _get_setting(run, key)) for key in unassigned_keys)
        rows[row_label][line_key].append(run[1])

    def build_panel(row_label: str, column_label: str) -> Panel:
        results_by_style = {
            (colour_label, dash_label): rows[row_label].get((column_label, colour_label, dash_label), [])
            for colour_label in colours
            for dash_label in dashes
        }
        lines = [
            Line("", _collect_samples(results, measure), colours[colour_label], dashes[dash_label])
            for (colour_label, dash_label), results in results_by_style.items()
            if results
        ]
        attacks = [result.job.get("attack") or {} for results in results_by_style.values() for result in results]
        attack_starts = {attack["start_round"] for attack in attacks if attack.get("clients")}
        return Panel(
            lines, _join_labels((row_label, column_label)), attack_starts.pop() if len(attack_starts) == 1 else None
        )

    column_groups = [
        column_labels[start : start + _MAX_COLUMNS] for start in range(0, len(column_labels), _MAX_COLUMNS)
    ]
    panels = [
        [build_panel(row_label, column_label) for column_label in group]
        for row_label in rows
        for group in column_groups
    ]
    size = {1: (960, 360), 2: (480, 300)}.get(len(column_labels), (320, 260))
    legend_lines = [Line(label, colour=value) for label, value in colours.items()]
    legend_lines += [Line(label, colour=GREY, dash=value) for label, value in dashes.items()]
    return render_figure(
        panels, METRIC_TITLES[measure], as_percent=measure in FRACTION_METRICS, size=size, legend_lines=legend_lines
    )


def _find_varied_keys(runs: Sequence[Run]) -> list[str]:
    """Return the keys, other than `seed`, whose values differ between `runs`."""
    keys = dict.fromkeys(key for settings, _ in runs for key in settings if key != "seed")
    return [key for key in keys if len({format_setting(_get_setting(run, key)) for run in runs}) > 1]


def _pop_first_key(unassigned_keys: list[str], *preferred_keys: str | None) -> str | None:
    """Remove the first of `preferred_keys` that is in `unassigned_keys` and return it, or return None."""
    return next(
        (unassigned_keys.pop(unassigned_keys.index(key)) for key in preferred_keys if key and key in unassigned_keys),
        None,
    )


def _get_setting(run: Run, key: str) -> Any:
    settings, result = run
    return settings[key] if key in settings else get_job_value(result.job, key)


def _format_label(key: str | None, value: Any) -> str:
    if key == "pool.labels":
        return "labelled" if value else "unlabelled"
    return (
        _LABEL_FORMATS[key].format(format_setting(value))
        if key in _LABEL_FORMATS
        else f"{key} = {format_setting(value)}"
    )


def _join_labels(labels: Iterable[str]) -> str:
    return ", ".join(filter(None, labels))


def _collect_samples(results: Sequence[Result], measure: str) -> list[tuple[int, float | None]]:
    return [
        (round_result.round, getattr(round_result, measure)) for result in results for round_result in result.rounds
    ]


def _assign_colours(labels: Sequence[str]) -> dict[str, str]:
    """Map each label to a palette colour, or to evenly spaced hues if the palette is too small."""
    if len(labels) <= len(COLOURS):
        return dict(zip(labels, COLOURS, strict=False))
    rgb_colours = (colorsys.hls_to_rgb(0.75 * (1 - index / len(labels)), 0.42, 0.7) for index in range(len(labels)))
    return {
        label: "#" + bytes(round(255 * channel) for channel in rgb).hex()
        for label, rgb in zip(labels, rgb_colours, strict=True)
    }
