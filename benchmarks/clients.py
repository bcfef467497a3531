"""Benchmark of a simulated round's memory and time with 1,000 and 10,000 clients."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import psutil
import tomli_w
import typer

from benchmarks.harness import DataOption, build_fashion_job
from benchmarks.tables import print_table
from fedloom import Result

_IMAGE_BYTES = 28 * 28
_CONFIGURATIONS = [(1000, 50, "default"), (10_000, 50, "default"), (1000, 1000, "none"), (10_000, 10_000, "none")]
_LARGEST_DEFENDED = 1000, 1000, "default"


def main(data: DataOption, samples: Annotated[int, typer.Option(min=1, max=6, help="For each client.")] = 6) -> None:
    """Run one MLP round of each size as a command. Memory is the peak proportional set size of all its processes."""
    rows = []
    for clients, sampled_count, defence in (*_CONFIGURATIONS, _LARGEST_DEFENDED):
        job = build_fashion_job(data, "mlp", 1, clients=clients, samples_per_client=samples, test_samples=2000)
        job |= {"federation": {"sampled_share": sampled_count / clients}, "defence": {"name": defence}}
        with tempfile.TemporaryDirectory() as directory:
            (job_file := Path(directory, "job.toml")).write_text(tomli_w.dumps(job))
            peak = _measure_peak_memory(["simulate", job_file, "--out", output_directory := Path(directory, "out")])
            seconds, data_bytes = Result.load(output_directory).rounds[0].seconds, clients * samples * _IMAGE_BYTES
        rows.append(
            [
                f"{clients:,}",
                f"{sampled_count:,}",
                defence,
                f"{data_bytes / 1e6:.0f}",
                f"{peak / 1e6:.0f}",
                f"{seconds:.2f}",
            ]
        )
    print_table("Many clients.", ["Clients", "In a round", "Defence", "Their data, MB", "Peak, MB", "Seconds"], rows)


def _measure_peak_memory(arguments: list[str | Path]) -> int:
    peak, process = 0, psutil.Popen([sys.executable, "-m", "fedloom_cli", *arguments], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children())))
        time.sleep(0.05)
    if process.returncode:
        sys.exit("fedloom simulate failed.")
    return peak


if __name__ == "__main__":
    typer.run(main)
