"""Benchmark of the time that a ledger and the stores add to a round."""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

import fedloom
from benchmarks.harness import DataOption, build_fashion_job
from benchmarks.tables import format_spread, print_table
from fedloom import network


def main(data: DataOption, rounds: Annotated[int, typer.Option(min=2, help="The first is not timed.")] = 30) -> None:
    """Run one job of ten MLP nodes with no ledger, on the embedded one and on Fabric."""
    job = build_fashion_job(data, "mlp", rounds, clients=10, samples_per_client=1000, test_samples=2000)
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        results = {"none": fedloom.simulate(job, directory / "none")}
        for kind in ("embedded", "fabric"):
            with network.running(directory / f"{kind}-network", embedded=kind == "embedded") as ledger:
                results[kind] = fedloom.run(job, directory / kind, network=ledger.directory)

    seconds = {kind: [record.seconds for record in result.rounds[1:]] for kind, result in results.items()}
    added = {kind: statistics.median(times) - statistics.median(seconds["none"]) for kind, times in seconds.items()}
    print_table(
        "A round of ten MLP nodes with 1,000 Fashion-MNIST samples each.",
        ["Ledger", "Seconds, median (range)", "Added", "Model"],
        (
            [kind, format_spread(seconds[kind]), f"{added[kind]:.3f}", result.model_sha256[:12]]
            for kind, result in results.items()
        ),
    )
    if len({result.model_sha256 for result in results.values()}) > 1:
        sys.exit("The three models differ.")


if __name__ == "__main__":
    typer.run(main)
