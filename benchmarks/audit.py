"""Benchmark of `fedloom audit`: its time and peak memory for a short and a long job."""

import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import typer

from benchmarks.harness import DataOption, build_fashion_job
from benchmarks.tables import print_table
from fedloom import network, run

# On Linux a child inherits its parent's peak memory figure, so a small intermediate process takes the measurement.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10)))
"""


def main(data: DataOption, short: int = 10, long: int = 100, clients: int = 10) -> None:
    """Run an MLP job of each length on a new network of each kind, and time the whole audit command."""
    rows = []
    for kind, rounds in product(("fabric", "embedded"), (short, long)):
        with tempfile.TemporaryDirectory() as directory:
            job = build_fashion_job(data, "mlp", rounds, clients=clients, samples_per_client=64, test_samples=60)
            with network.running(Path(directory, "network"), embedded=kind == "embedded") as ledger:
                run(job, Path(directory, "out"), network=ledger.directory)
            seconds, cpu_seconds, memory = min(_measure_audit(Path(directory, "out/audit")) for _ in range(2))
        rows.append([kind, rounds, f"{seconds:.2f}", f"{cpu_seconds:.2f}", f"{rounds / seconds:.1f}", f"{memory:.0f}"])
    print_table(
        f"Auditing an MLP job of {clients} clients under the default defence; the better of two, start-up included.",
        ["Ledger", "Rounds", "Seconds", "Processor seconds", "Rounds a second", "Peak memory, MiB"],
        rows,
    )


def _measure_audit(bundle: Path) -> tuple[float, ...]:
    command, start_time = [sys.executable, "-m", "fedloom_cli", "audit", str(bundle)], time.perf_counter()
    usage = subprocess.check_output([sys.executable, "-c", _MEASUREMENT_SCRIPT, *command])
    return time.perf_counter() - start_time, *map(float, usage.split())


if __name__ == "__main__":
    typer.run(main)
