"""Benchmark of contributing, sealing and fetching a pool of 6,000 CIFAR-10 images."""

import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import psutil
import typer

from benchmarks.tables import print_table
from fedloom import network
from fedloom.data.pool.contributions import MAX_POOL_BYTES, Contribution
from fedloom.experiments.hosting.service_configs import format_node_name
from fedloom.ledger.store.blob_store import POOL, BlobKey
from scripts.drills.cluster import create_cluster
from scripts.drills.faults import list_ledger_processes


def main(
    data: Annotated[Path, typer.Option(exists=True, file_okay=False, resolve_path=True, help="CIFAR-10's directory.")],
) -> None:
    """Time from the proposal until every organisation has the pool. Ten nodes contribute 12% of 5,000 images each."""
    job = {
        "device": "cpu",
        "data": {"dataset": "cifar10", "path": str(data), "samples_per_client": 5000, "test_samples": 300},
        "pool": {"alpha": 0.12},
    }
    rows = []
    for kind in ("embedded", "fabric"):
        with (
            tempfile.TemporaryDirectory() as directory,
            network.running(Path(directory, "network"), embedded=kind == "embedded") as ledger,
            create_cluster(ledger, job, Path(directory)) as cluster,
        ):
            cluster.start_services()
            with _sample_memory([*list_ledger_processes(ledger).values(), *cluster.list_processes()]) as samples:
                start_time = time.perf_counter()
                cluster.propose_job()
                pool_key = BlobKey(
                    cluster.job_name, POOL, cluster.wait_for_final_round(0, attestation_count=3).result.pool_digest
                )
                for name, client_indices in cluster.client_indices.items():
                    content = cluster.connect_store(name, name, "node", format_node_name(client_indices[0])).get_blob(
                        pool_key, MAX_POOL_BYTES
                    )
                seconds = time.perf_counter() - start_time
                cluster.wait_until(
                    lambda: cluster.ledger.get_round(1).submitted
                )  # so that the peak has the nodes' copies in it
            images = len(Contribution.from_bytes(content, cluster.experiment.schema, cluster.experiment.job.pool))
            rows.append([kind, f"{images:,}", f"{seconds:.1f}", f"{max(samples) / 1e9:.2f}"])
    print_table(
        "A pool of CIFAR-10 images. Memory is the proportional set size of the ledger, aggregators and nodes together.",
        ["Ledger", "Images", "Seconds", "Peak GB"],
        rows,
    )


@contextmanager
def _sample_memory(processes: Sequence[psutil.Process]) -> Iterator[list[int]]:
    samples, done = list[int](), threading.Event()

    def record_samples() -> None:
        while not done.wait(0.5):
            samples.append(sum(process.memory_full_info().pss for process in processes))

    (watcher := threading.Thread(target=record_samples)).start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


if __name__ == "__main__":
    typer.run(main)
