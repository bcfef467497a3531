"""Benchmark of round time and memory over 1,000 rounds, and of service restarts after them."""

import statistics
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.round_times import record_finalisation_times
from benchmarks.tables import print_table
from fedloom import network
from scripts.drills import tiny_job
from scripts.drills.cluster import AGGREGATOR, NODES, JobCluster, create_cluster
from scripts.drills.faults import list_ledger_processes

_INTERVAL_COUNT = 5


def main(
    rounds: Annotated[int, typer.Option(min=2 * _INTERVAL_COUNT)] = 1000,
    fabric: Annotated[bool, typer.Option(help="Use Fabric instead of the embedded ledger.")] = False,
) -> None:
    """Train a linear model with one node per organisation, so that the time is almost all platform overhead."""
    job = tiny_job.build_job(min_updates=2)
    job["data"]["clients"] = 3
    with (
        tempfile.TemporaryDirectory() as directory,
        network.running(Path(directory, "network"), embedded=not fabric) as ledger,
        create_cluster(ledger, job, Path(directory)) as cluster,
        record_finalisation_times(cluster) as finalisation_times,
    ):

        def is_final(round_number: int) -> bool:
            return len(finalisation_times) > round_number

        cluster.start_services()
        cluster.propose_job()
        groups, rows = [cluster.list_processes("Org1", AGGREGATOR), cluster.list_processes("Org1", NODES)], []
        groups.append(list(list_ledger_processes(ledger).values()))
        for first, last in pairwise(range(0, rounds + 1, rounds // _INTERVAL_COUNT)):
            for round_number in (*range(first, last, 20), last):
                cluster.wait_until(partial(is_final, round_number), interval_seconds=0.5)
            seconds = statistics.median(end - start for start, end in pairwise(finalisation_times[first : last + 1]))
            memory = [sum(process.memory_info().rss for process in group) / 1e6 for group in groups]
            rows.append([f"{first + 1} to {last}", f"{seconds:.3f}", *(f"{megabytes:.0f}" for megabytes in memory)])
        restarts = [["A node", _time_restart(cluster, NODES)], ["An aggregator", _time_restart(cluster, AGGREGATOR)]]
        restarts.append(
            ["An aggregator that lost its checkpoint", _time_restart(cluster, AGGREGATOR, delete_checkpoint=True)]
        )
    header = ["Rounds", "Seconds a round, median", "Aggregator, MB", "Node, MB", "Ledger, MB"]
    print_table(f"A long job on the {ledger.kind} ledger, with resident memory after each stretch.", header, rows)
    print_table("From a restart, imports done, to its part in a new round.", ["Restarted", "Seconds"], restarts)


def _time_restart(cluster: JobCluster, package: str, delete_checkpoint: bool = False) -> str:
    cluster.kill_services("Org1", package)
    if delete_checkpoint:
        (cluster.get_job_directory("Org1") / "bookmark").unlink()
    round_number, start_time = cluster.ledger.get_status().job.round_number + 1, time.perf_counter()
    cluster.start_services("Org1", package)
    cluster.wait_until(
        lambda: any(
            0 in round_record.submitted if package == NODES else "Org1" in round_record.attestations
            for round_record in cluster.ledger.list_rounds(round_number, 20)
        ),
        interval_seconds=0.05,
    )
    return f"{time.perf_counter() - start_time:.1f}"


if __name__ == "__main__":
    typer.run(main)
