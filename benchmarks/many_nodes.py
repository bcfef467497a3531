"""Benchmark of round time by the number of nodes, which share a few processes."""

import statistics
import tempfile
from pathlib import Path
from typing import Annotated

import typer

import fedloom
from benchmarks.harness import DataOption, build_fashion_job
from benchmarks.tables import format_spread, print_table
from fedloom import network


def main(
    data: DataOption,
    few: int = 10,
    many: int = 100,
    samples: Annotated[int, typer.Option(help="For each node.")] = 500,
    rounds: Annotated[int, typer.Option(min=2, help="The first is not timed.")] = 7,
) -> None:
    """Run an MLP job with few nodes and with many, on each ledger."""
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for kind in ("fabric", "embedded"):
            with network.running(Path(directory, kind), embedded=kind == "embedded") as ledger:
                seconds = []
                for nodes in (few, many):
                    job = build_fashion_job(
                        data, "mlp", rounds, clients=nodes, samples_per_client=samples, test_samples=2000
                    )
                    result = fedloom.run(job, Path(directory, f"{kind}-{nodes}"), network=ledger.directory)
                    seconds.append([record.seconds for record in result.rounds[1:]])
            ratio = statistics.median(seconds[1]) / statistics.median(seconds[0])
            rows.append([kind, *map(format_spread, seconds), f"{ratio:.1f}"])
    print_table(
        f"A round of MLP nodes with {samples} samples each: seconds, median (range).",
        ["Ledger", f"{few} nodes", f"{many} nodes", "Ratio"],
        rows,
    )


if __name__ == "__main__":
    typer.run(main)
