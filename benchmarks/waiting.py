"""Benchmark of `--help`, an error in a job file, reading each dataset, and a long job's overhead."""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.tables import print_table
from fedloom import RoundResult, load_job, simulate
from fedloom.data.partitioned_dataset import load_partitioned_dataset


def main(
    dataset: Annotated[list[str] | None, typer.Option(metavar="NAME=PATH", help="A dataset to read.")] = None,
    rounds: Annotated[int, typer.Option(min=200, help="Of the long job.")] = 1000,
) -> None:
    """Time commands as processes, and the other operations in this process after its imports."""
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            *_time_commands(Path(directory)),
            *_time_dataset_reads(dataset or []),
            *_time_long_job(Path(directory, "long"), rounds),
        ]
    print_table("Waiting.", ["Work", "Seconds"], ([name, f"{seconds:.3f}"] for name, seconds in rows))


def _time_commands(directory: Path) -> Iterator[tuple[str, float]]:
    (job := directory / "job.toml").write_text("[train]\nepoch = 2\n")
    for name, arguments in {
        "--help": ["--help"],
        "An error in a job file": ["simulate", str(job), "--out", str(directory)],
    }.items():
        command = partial(subprocess.run, [sys.executable, "-m", "fedloom_cli", *arguments], capture_output=True)
        yield f"{name}, median of 9", statistics.median(timeit.repeat(command, number=1, repeat=9))


def _time_dataset_reads(datasets: list[str]) -> Iterator[tuple[str, float]]:
    for name, _, path in (dataset.partition("=") for dataset in datasets):
        for size, counts in {"2,000 samples": {"samples_per_client": 100, "test_samples": 1000}, "all": {}}.items():
            job = load_job({"data": {"dataset": name, "path": path, **counts}})
            yield f"Reading {name}, {size}", timeit.timeit(partial(load_partitioned_dataset, job), number=1)


def _time_long_job(output_directory: Path, rounds: int) -> Iterator[tuple[str, float]]:
    """Time a job of ten clients on the digits that is interrupted before its last round and resumed."""
    job, ends = load_job({"rounds": rounds, "device": "cpu"}), []

    def record_round(record: RoundResult) -> None:
        ends.append(time.perf_counter())
        if record.round == rounds - 1:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        simulate(job, output_directory, on_round=record_round)
    yield "A round, of the first hundred", (ends[100] - ends[0]) / 100
    yield "A round, of the last hundred", (ends[-1] - ends[-101]) / 100
    start_time = time.perf_counter()
    simulate(job, output_directory, on_round=record_round)
    yield f"Resuming, to the end of round {rounds:,}", ends[-1] - start_time
    yield "Writing the results and the report", time.perf_counter() - ends[-1]


if __name__ == "__main__":
    typer.run(main)
