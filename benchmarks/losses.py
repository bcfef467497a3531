"""Benchmark of the delay that a killed aggregator or Raft leader causes on Fabric."""

import random
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import typer

from benchmarks.round_times import record_finalisation_times
from benchmarks.tables import print_table
from fedloom import network
from scripts.drills import tiny_job
from scripts.drills.cluster import AGGREGATOR, create_cluster
from scripts.drills.faults import STEPS, FaultContext, kill_raft_leader, log_elections
from scripts.drills.invariants import InvariantChecker

_ROUNDS = 6


def main() -> None:
    """Inject each fault after each step of a round, and time the following rounds. The deadline is 600 s."""
    log_elections()
    with (
        tempfile.TemporaryDirectory() as directory,
        network.running(Path(directory, "network"), embedded=False) as ledger,
        create_cluster(ledger, tiny_job.build_job(), Path(directory)) as cluster,
        record_finalisation_times(cluster) as finalisation_times,
    ):
        history = InvariantChecker(cluster)

        def time_rounds_after(fault: Callable[[], object]) -> list[float]:
            first = len(finalisation_times) - 1
            fault()
            last = len(finalisation_times) + _ROUNDS
            cluster.wait_until(lambda: len(finalisation_times) >= last)
            return [end - start for start, end in pairwise(finalisation_times[first:last])]

        def kill_aggregator(strike: FaultContext) -> None:
            strike.wait_for_step()
            cluster.kill_services(strike.victim, AGGREGATOR)

        cluster.start_services()
        cluster.propose_job()
        cluster.wait_for_final_round(2)
        baseline_seconds, rows = statistics.median(time_rounds_after(lambda: None)), []
        for name, fault in (
            ("An aggregator, for good", kill_aggregator),
            ("The Raft leader", kill_raft_leader),
        ):
            for step in STEPS:
                seconds = time_rounds_after(
                    partial(fault, FaultContext(cluster, history, random.Random(0), "Org3", step))
                )
                slow = [each - baseline_seconds for each in seconds if each > baseline_seconds + 1]
                rows.append([name, step, len(slow), f"{sum(slow):.1f}", f"{statistics.median(seconds[-3:]):.2f}"])
                cluster.start_services("Org3", AGGREGATOR)
                history.wait_until_healthy()
    print_table(
        f"Losses on Fabric, where a round of this job takes {baseline_seconds:.2f} s.",
        ["Killed", "After a", "Rounds delayed by over 1 s", "Seconds lost", "Seconds a round afterwards"],
        rows,
    )


if __name__ == "__main__":
    typer.run(main)
