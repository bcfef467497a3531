"""The `fedloom.sweep` entry point: plans the trials, runs them, and writes the summary."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from fedloom.common import extras
from fedloom.common.errors import UserError
from fedloom.experiments.sweeps.grid import Trial, plan_trials
from fedloom.experiments.sweeps.output import claim_output_directory
from fedloom.experiments.sweeps.tables import write_tables
from fedloom.job.loader import JobSource
from fedloom.metrics.results import RoundResult
from fedloom.report.sweep import write_sweep_report


def sweep(
    job: JobSource,
    out: str | PathLike[str],
    over: Mapping[str, Iterable[Any]],
    *,
    changes: Mapping[str, Any] | None = None,
    address: str | None = None,
    workers: int | None = None,
    cells_per_gpu: int = 4,
    on_start: Callable[[Sequence[Trial]], object] | None = None,
    on_round: Callable[[RoundResult, Trial], object] | None = None,
    on_cell: Callable[[Trial], object] | None = None,
) -> list[Trial]:
    """Simulate `job`, with `changes`, under every combination of the values in `over`, and return the trials.

    Trials that are already finished in `out` are kept. Each returned trial has a result or an error. The callbacks run
    in the caller's thread: `on_start` gets all trials; `on_round` and `on_cell` (called when a trial ends) get only
    those that had no result at the start.
    """
    if (workers is not None and workers < 1) or not 1 <= cells_per_gpu <= 100:
        raise UserError("workers must be at least 1, and cells_per_gpu from 1 to 100.")
    output_directory = Path(out)
    trials = plan_trials(job, output_directory, over, changes or {})
    extras.require_library("ray", "sweep", "A sweep")
    from fedloom.experiments.sweeps.cluster import connect_to_ray
    from fedloom.experiments.sweeps.scheduler import run_trials

    with claim_output_directory(output_directory, trials):
        if on_start:
            on_start(trials)
        if pending := [trial for trial in trials if not trial.result]:
            with connect_to_ray(address, [trial.job for trial in pending], workers):
                events = run_trials(pending, remote=address is not None, workers=workers, trials_per_gpu=cells_per_gpu)
                try:
                    for trial, round_result in events:
                        if round_result and on_round:
                            on_round(round_result, trial)
                        elif not round_result and on_cell:
                            on_cell(trial)
                finally:
                    _write_summary(trials, output_directory)
        else:
            _write_summary(trials, output_directory)
    return trials


def _write_summary(trials: Sequence[Trial], output_directory: Path) -> None:
    write_tables(trials, output_directory)
    write_sweep_report(trials, output_directory / "report.html")
