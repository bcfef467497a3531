"""Benchmark of node and aggregator memory with a 600 MB model. It needs Linux, 14 GB of memory and 20 GB of disk."""

import tempfile
import time
from pathlib import Path

import psutil
import typer
from torch import nn

from benchmarks.tables import print_table
from fedloom import network
from scripts.drills.cluster import AGGREGATOR, NODES, create_cluster

_WIDTH, _LAYERS = 4096, 9


def build_model() -> nn.Module:
    """Return an MLP of about 600 MB."""
    hidden = (part for _ in range(_LAYERS) for part in (nn.Linear(_WIDTH, _WIDTH), nn.Tanh()))
    return nn.Sequential(nn.Flatten(), nn.Linear(64, _WIDTH), *hidden, nn.Linear(_WIDTH, 10))


def main(rounds: int = 2, embedded: bool = False) -> None:
    """Run the model through three nodes and three aggregators, and sample their memory every 20 ms."""
    job = {
        "rounds": rounds,
        "device": "cpu",
        "data": {"clients": 3, "samples_per_client": 8, "test_samples": 30},
        "model": {"name": "benchmarks.large_model:build_model"},
    }
    with (
        tempfile.TemporaryDirectory() as directory,
        network.running(Path(directory, "network"), embedded=embedded) as ledger,
        create_cluster(ledger, job, Path(directory)) as cluster,
    ):
        cluster.start_services()
        cluster.wait_until(lambda: all(store.is_reachable() for store in cluster.stores.values()))
        kinds = {process: kind for kind in (NODES, AGGREGATOR) for process in cluster.list_processes(None, kind)}
        idle = {process: _get_memory_usage(process) for process in kinds}
        peaks, size = dict.fromkeys((NODES, AGGREGATOR), (0, 0)), cluster.job_spec.model_bytes
        cluster.propose_job()
        start_time = time.perf_counter()
        for round_number in range(1, rounds + 1):

            def is_measured(round_number: int = round_number) -> bool:
                for _ in range(25):
                    for process, kind in kinds.items():
                        private_bytes, resident_bytes = (
                            now - then for now, then in zip(_get_memory_usage(process), idle[process], strict=True)
                        )
                        peaks[kind] = max(peaks[kind][0], private_bytes), max(peaks[kind][1], resident_bytes)
                    time.sleep(0.02)
                return len(cluster.ledger.get_round(round_number).metrics) == len(cluster.admins)

            cluster.wait_until(is_measured, interval_seconds=0)
        seconds, permitted = time.perf_counter() - start_time, cluster.wait_for_final_round(rounds).permitted
    print_table(
        f"A {size / 1e6:.0f} MB model on the {ledger.kind} ledger: {rounds} rounds took {seconds:.0f} s in all, "
        f"and the last had {len(permitted)} updates. Peaks above the idle process, in multiples of the model.",
        ["Process", "Its own memory", "With the files that it has mapped"],
        (
            [name, *(f"{peak / size:.2f}" for peak in peaks[kind])]
            for name, kind in (("A node, training included", NODES), ("An aggregator", AGGREGATOR))
        ),
    )


def _get_memory_usage(process: psutil.Process) -> tuple[int, int]:
    usage = process.memory_info()
    return usage.rss - usage.shared, usage.rss


if __name__ == "__main__":
    typer.run(main)
