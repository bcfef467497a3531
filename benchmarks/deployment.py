"""Benchmark of a round on Fabric against deployed Flower and NVIDIA FLARE, which have no ledger and no defence."""

import os
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import typer

import fedloom
from benchmarks.harness import (
    DataOption,
    EnvironmentsOption,
    build_fashion_job,
    export_workload,
    get_peer_python,
    run_peer,
)
from benchmarks.peers.workload import RoundTimings
from benchmarks.tables import format_spread, print_table
from fedloom import network

_MODELS = {"mlp": "0.8 MB (MLP)", "resnet18": "45 MB (ResNet-18)"}
_PEERS = {
    "flare": ("NVIDIA FLARE", "nvflare", "flare", "default"),
    "flare-quick": ("NVIDIA FLARE, polling every {polling} s", "nvflare", "flare", "{polling}"),
    "flower": ("Flower", "flwr", "flower_deployed"),
}


def main(
    data: DataOption,
    clients: Annotated[int, typer.Option(min=3)] = 10,
    samples: Annotated[int, typer.Option(min=2, help="For each client. With few, the time is the platform's.")] = 4,
    rounds: Annotated[int, typer.Option(min=2, help="The first is not timed.")] = 6,
    peer: Annotated[list[str] | None, typer.Option(help=f"One of {', '.join(_PEERS)}; all without it.")] = None,
    polling: Annotated[float, typer.Option(help="For flare-quick.")] = 0.05,
    environments: EnvironmentsOption = None,
) -> None:
    """Time rounds of download, training, upload, averaging and evaluation. One framework runs at a time."""
    sizes = {"clients": clients, "samples_per_client": samples, "test_samples": 12}
    jobs = [fedloom.load_job(build_fashion_job(data, model, rounds, **sizes)) for model in _MODELS]
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        with network.running(directory / "network") as ledger:
            records = {
                "Fedloom on Fabric": [_time_fedloom(job, directory / job.model.name, ledger.directory) for job in jobs]
            }
        os.environ["OMP_NUM_THREADS"] = "1"  # as Fedloom's services have: there are more processes than cores
        for choice in peer or _PEERS:
            name, environment, module, *arguments = (word.format(polling=polling) for word in _PEERS[choice])
            trials = [export_workload(job, directory / f"{choice}-{job.model.name}.pt", tuned=False) for job in jobs]
            python = get_peer_python(environment, environments)
            records[name] = run_peer([python, "-m", f"benchmarks.peers.{module}", *arguments], trials, tuned=False)

    seconds = {name: [[b - a for a, b in pairwise(run.end_times)] for run in runs] for name, runs in records.items()}
    fedloom_medians = [statistics.median(times) for times in seconds["Fedloom on Fabric"]]
    print_table(
        f"A round of {clients} clients with {samples:,} samples each: seconds, median (range), and over Fedloom's.",
        ["Deployment", *_MODELS.values()],
        (
            [
                name,
                *(
                    f"{format_spread(t)}, {statistics.median(t) / fedloom_median:.2f}×"
                    for t, fedloom_median in zip(times, fedloom_medians, strict=True)
                ),
            ]
            for name, times in seconds.items()
        ),
    )


def _time_fedloom(job: fedloom.Job, output_directory: Path, ledger: Path) -> RoundTimings:
    record = RoundTimings()
    fedloom.run(job, output_directory, network=ledger, on_round=lambda result: record.end_round(result.accuracy or 0.0))
    return record


if __name__ == "__main__":
    typer.run(main)
