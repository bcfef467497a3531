"""A sweep's `report.html`."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from fedloom.common.files import write_atomically
from fedloom.common.formatting import format_setting
from fedloom.job import Job
from fedloom.metrics.results import Result
from fedloom.report.grid import FRACTION_METRICS, METRIC_TITLES, grid_figure
from fedloom.report.rendering import render_template

MAX_LINES = 100


class ReportedTrial(Protocol):
    """The attributes of a sweep's trial that the report reads."""

    settings: dict[str, Any]
    job: Job
    directory: Path
    result: Result | None

    @property
    def error(self) -> Exception | None:
        """The cause of the trial's failure, if it failed."""


def write_sweep_report(trials: Sequence[ReportedTrial], path: Path) -> None:
    """Render the results of `trials` as an HTML report and write it to `path`.

    Trials that differ only in their seed form one group. The figures show the first `MAX_LINES` groups.
    """
    keys = [key for key in trials[0].settings if key != "seed"]
    groups: dict[tuple[str, ...], list[ReportedTrial]] = defaultdict(list)
    for trial in trials:
        if trial.result:
            groups[tuple(format_setting(trial.settings[key]) for key in keys)].append(trial)
    plotted_runs = [
        (trial.settings, trial.result) for group in list(groups.values())[:MAX_LINES] for trial in group if trial.result
    ]
    final_values = {
        values: {metric: _format_final_value(group, metric) for metric in METRIC_TITLES}
        for values, group in groups.items()
    }
    page = render_template(
        "sweep.html",
        job=trials[0].job.model_dump(mode="json"),
        trials=trials,
        keys=keys,
        swept={key: [format_setting(trial.settings[key]) for trial in trials] for key in keys},
        groups=groups,
        final_values=final_values,
        metric_titles={
            metric: title
            for metric, title in METRIC_TITLES.items()
            if any(row[metric] for row in final_values.values())
        },
        figures={title: svg for metric, title in METRIC_TITLES.items() if (svg := grid_figure(plotted_runs, metric))},
        max_lines=MAX_LINES,
    )
    write_atomically(path, page)


def _format_final_value(trials: Sequence[ReportedTrial], metric: str) -> tuple[str, str] | None:
    """Format the mean and standard deviation of `metric` in the last round of `trials`; None if it has no value."""
    last_values = [getattr(trial.result.rounds[-1], metric) for trial in trials if trial.result]
    if not (values := [value for value in last_values if value is not None and math.isfinite(value)]):
        return None
    format_spec = ".1%" if metric in FRACTION_METRICS else ".3g"
    return format(statistics.mean(values), format_spec), f"± {statistics.stdev(values):{format_spec}}" if len(
        values
    ) > 1 else ""
