"""Benchmark of a simulated round in Fedloom, Flower's simulator and pfl-research."""

import statistics
import tempfile
from collections import defaultdict
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks import cases
from benchmarks.harness import (
    DataOption,
    EnvironmentsOption,
    TunedOption,
    export_workload,
    get_simulator_commands,
    run_peer,
)
from benchmarks.peers.workload import RoundTimings
from benchmarks.tables import format_spread, print_table
from fedloom import Job, RoundResult, load_job, simulate

_FEDLOOM_VARIANTS: dict[str, dict[str, Any]] = {
    "fedloom": {},
    "fedloom-defended": {"defence.name": "default"},
    "fedloom-bfloat16": {"train.precision": "bfloat16"},
}


class _RoundLimitError(Exception):
    """Stops a job after the timed rounds."""


def main(
    data: DataOption,
    cifar: cases.CifarOption = None,
    text: cases.TextOption = None,
    case: cases.CasesOption = None,
    without: Annotated[list[str] | None, typer.Option(help="A simulator to leave out, as the table names it.")] = None,
    rounds: Annotated[int | None, typer.Option(min=2, help="Overrides each case's. The first is not timed.")] = None,
    repetitions: Annotated[int, typer.Option("--turns", min=1, help="Runs of each simulator.")] = 2,
    tuned: TunedOption = False,
    environments: EnvironmentsOption = None,
) -> None:
    """Time each case's rounds in Fedloom, and in two configurations of each peer."""
    jobs = cases.build_jobs(case, data, cifar, text)
    jobs = {name: load_job(job, {"rounds": rounds or job.rounds}) for name, job in jobs.items()}
    variants = {
        name: changes for name, changes in _FEDLOOM_VARIANTS.items() if name == "fedloom" or name not in (without or ())
    }
    peers = {
        name: command for name, command in get_simulator_commands(environments).items() if name not in (without or ())
    }
    records: dict[str, dict[str, list[RoundTimings]]] = {name: defaultdict(list) for name in jobs}
    with tempfile.TemporaryDirectory() as directory:
        workloads = [
            export_workload(job, Path(directory, f"{number}.pt"), tuned) for number, job in enumerate(jobs.values())
        ]
        for _ in range(repetitions):
            for simulator, changes in variants.items():
                for name, job in jobs.items():
                    records[name][simulator].append(_time_fedloom(load_job(job, changes)))
            for simulator, command in peers.items():
                for name, record in zip(jobs, run_peer(command, workloads, tuned), strict=True):
                    records[name][simulator].append(record)
    print_table(
        f"A simulated round{', with tuned peers' if tuned else ''}.",
        ["Case", "Simulator", "Seconds, median (range)", "Time over Fedloom's", "Last accuracy"],
        ([name, *row] for name, runs in records.items() for row in _build_rows(runs)),
    )


def _build_rows(records: dict[str, list[RoundTimings]]) -> list[list[str]]:
    seconds = {name: [b - a for run in runs for a, b in pairwise(run.end_times)] for name, runs in records.items()}
    ratios = {name: statistics.median(times) / statistics.median(seconds["fedloom"]) for name, times in seconds.items()}
    return [
        [name, format_spread(seconds[name]), f"{ratios[name]:.2f}", f"{statistics.mean(r.accuracy for r in runs):.1%}"]
        for name, runs in records.items()
    ]


def _time_fedloom(job: Job) -> RoundTimings:
    """Time the job's rounds. One extra round starts, since training overlaps the previous round's evaluation."""
    rounds: list[RoundResult] = []

    def record_round(result: RoundResult) -> None:
        rounds.append(result)
        if result.round == job.rounds:
            raise _RoundLimitError

    with tempfile.TemporaryDirectory() as output_directory, suppress(_RoundLimitError):
        simulate(load_job(job, {"rounds": job.rounds + 1}), output_directory, on_round=record_round)
    return RoundTimings(list(accumulate(result.seconds for result in rounds)), rounds[-1].accuracy or 0.0)


if __name__ == "__main__":
    typer.run(main)
