"""Benchmark of the time from the command to the end of round 1, in Fedloom, Flower and pfl-research."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import tomli_w
import typer

from benchmarks import cases
from benchmarks.harness import DataOption, EnvironmentsOption, export_workload, get_simulator_commands, run_peer
from benchmarks.tables import format_spread, print_table
from fedloom import load_job


def main(
    data: DataOption,
    cifar: cases.CifarOption = None,
    text: cases.TextOption = None,
    case: Annotated[str, typer.Option(help="Such as cnn/10 or lstm/1000.")] = "mlp/10",
    repetitions: Annotated[int, typer.Option("--turns", min=1, help="Starts of each simulator.")] = 3,
    environments: EnvironmentsOption = None,
) -> None:
    """Time each simulator's start. Fedloom reads, partitions and hashes the dataset; the peers receive tensors."""
    job = load_job(cases.build_jobs([case], data, cifar, text)[case], {"rounds": 1})
    peers, seconds = get_simulator_commands(environments), defaultdict[str, list[float]](list)
    del peers["flower-clients"]
    with tempfile.TemporaryDirectory() as directory:
        workload, job_file = export_workload(job, Path(directory, "cell.pt"), tuned=False), Path(directory, "job.toml")
        job_file.write_text(tomli_w.dumps(job.model_dump(mode="json", exclude_unset=True)))
        for repetition in range(repetitions):
            seconds["fedloom"].append(_time_fedloom(job_file, Path(directory, str(repetition))))
            for name, command in peers.items():
                start_time = time.perf_counter()  # all processes share this clock
                seconds[name].append(run_peer(command, [workload], tuned=False)[0].end_times[0] - start_time)
    fedloom_median = statistics.median(seconds["fedloom"])
    print_table(
        f"From the command to the end of round 1 of {case}.",
        ["Simulator", "Seconds, median (range)", "Time over Fedloom's"],
        (
            [name, format_spread(times), f"{statistics.median(times) / fedloom_median:.2f}"]
            for name, times in seconds.items()
        ),
    )


def _time_fedloom(job: Path, output_directory: Path) -> float:
    """Return the seconds until `fedloom simulate` prints the line of round 1."""
    start_time, command = (
        time.perf_counter(),
        [sys.executable, "-m", "fedloom_cli", "simulate", str(job), "--out", str(output_directory)],
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        ends = [time.perf_counter() for line in process.stdout or () if line.startswith("round 1/")]
    if process.returncode:
        sys.exit("fedloom simulate failed.")
    return ends[0] - start_time


if __name__ == "__main__":
    typer.run(main)
