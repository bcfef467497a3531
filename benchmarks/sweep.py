"""Benchmark of twelve small trials in `fedloom sweep` against a loop over Flower's simulator."""

import itertools
import statistics
import sysconfig
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import tomli_w
import typer

from benchmarks.harness import (
    DataOption,
    EnvironmentsOption,
    TunedOption,
    build_fashion_job,
    export_workload,
    get_peer_python,
    run_command,
    run_peer,
)
from benchmarks.tables import format_spread, print_table
from fedloom import Result, load_job
from fedloom.common.processes import get_cpu_count

GRID: dict[str, tuple[float, ...]] = {"data.beta": (0.2, 0.6, 1.0), "train.learning_rate": (0.05, 0.1), "seed": (1, 2)}


def main(
    data: DataOption,
    model: Annotated[str, typer.Option(help="mlp, cnn or lenet.")] = "mlp",
    clients: Annotated[int, typer.Option(min=2)] = 10,
    samples: Annotated[int, typer.Option(min=1, help="For each client.")] = 500,
    test_samples: Annotated[int, typer.Option(min=1)] = 2000,
    rounds: Annotated[int, typer.Option(min=1, help="Per trial.")] = 10,
    repetitions: Annotated[int, typer.Option("--turns", min=1, help="Runs of each side, alternating.")] = 2,
    tuned: TunedOption = False,
    environments: EnvironmentsOption = None,
) -> None:
    """Time both sweeps as whole commands. Flower receives its data partitioned, and writes no reports."""
    job = build_fashion_job(data, model, rounds, clients=clients, samples_per_client=samples, test_samples=test_samples)
    job["defence"] = {"name": "none"}  # on skewed splits a defence rejects clients that Flower averages
    jobs = [load_job(job, dict(zip(GRID, values, strict=True))) for values in itertools.product(*GRID.values())]
    flower: list[str | Path] = [get_peer_python("flwr", environments), "-m", "benchmarks.peers.flower"]
    seconds: dict[str, list[float]] = defaultdict(list)
    accuracies: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        (job_file := Path(directory, "job.toml")).write_text(tomli_w.dumps(job))
        workloads = [export_workload(job, Path(directory, f"{number}.pt"), tuned) for number, job in enumerate(jobs)]
        for repetition in range(repetitions):
            start_time = time.perf_counter()
            accuracies["Fedloom"] += _run_fedloom_sweep(job_file, Path(directory, str(repetition)))
            flower_start_time = time.perf_counter()
            accuracies["Flower"] += [
                r.accuracy for r in run_peer([*flower, "server", str(get_cpu_count())], workloads, tuned)
            ]
            seconds["Flower"].append(time.perf_counter() - flower_start_time)
            seconds["Fedloom"].append(flower_start_time - start_time)

    print_table(
        f"A sweep of {model}: {len(jobs)} trials of {rounds} rounds, {clients} clients of {samples:,} samples, "
        f"{test_samples:,} test samples{', tuned peer' if tuned else ''}.",
        ["Sweep", "Seconds, median (range)", "Trials", "Mean final accuracy"],
        (
            [
                name,
                format_spread(seconds[name]),
                len(final_accuracies) // repetitions,
                f"{statistics.mean(final_accuracies):.1%}",
            ]
            for name, final_accuracies in accuracies.items()
        ),
    )
    print(
        f"Fedloom is {statistics.median(seconds['Flower']) / statistics.median(seconds['Fedloom']):.2f} times as fast."
    )


def _run_fedloom_sweep(job: Path, output_directory: Path) -> list[float]:
    """Run the sweep, and return each trial's final accuracy."""
    axes = [f"--over={key}={','.join(map(str, values))}" for key, values in GRID.items()]
    run_command([Path(sysconfig.get_path("scripts"), "fedloom"), "sweep", job, "--out", output_directory, *axes])
    return [Result.load(path.parent).rounds[-1].accuracy or 0.0 for path in output_directory.rglob("result.json")]


if __name__ == "__main__":
    typer.run(main)
