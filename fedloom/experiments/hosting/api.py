"""The public `run` function.

This module does not import torch, so the launcher process starts first and both processes import it in parallel.
"""

from os import PathLike
from pathlib import Path

from fedloom.experiments.hosting.services import ServiceGroup
from fedloom.experiments.progress import ProgressListener, RoundCallback
from fedloom.job.loader import JobSource, load_job
from fedloom.metrics.results import Result
from fedloom.network import open_network


def run(
    job: JobSource,
    out: str | PathLike[str],
    *,
    network: str | PathLike[str] | None = None,
    on_round: RoundCallback | None = None,
    progress: ProgressListener | None = None,
) -> Result:
    """Run `job` on a ledger, write its results to the directory `out`, and return them. A second call resumes it.

    `network` is the directory of a running network; without it, the job gets an embedded ledger of its own. The other
    parameters are those of `simulate`.
    """
    job = load_job(job)
    running_network = open_network(Path(network)) if network else None
    with ServiceGroup() as services:
        from fedloom.experiments.hosting.orchestrator import host_job

        return host_job(job, Path(out).absolute(), running_network, services, progress or ProgressListener(), on_round)
