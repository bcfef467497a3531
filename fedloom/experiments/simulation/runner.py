"""Running a simulated job, from its settings to its result files."""

from os import PathLike
from pathlib import Path

from fedloom.data.pool.contributions import (
    Contribution,
    check_contribution_size,
    merge_contributions,
    select_contribution,
)
from fedloom.experiments.output import open_output
from fedloom.experiments.privacy_accounts import prepare_accounts, record_privacy_spending
from fedloom.experiments.progress import ProgressListener, RoundCallback
from fedloom.experiments.setup import Experiment, set_up_experiment
from fedloom.experiments.simulation.round_loop import has_reached_target, run_rounds
from fedloom.experiments.simulation.worker_context import WorkerContext
from fedloom.experiments.simulation.worker_pool import start_worker_pool
from fedloom.job.loader import JobSource, load_job
from fedloom.metrics.results import PoolResult, Result
from fedloom.tensors import weights
from fedloom.training import devices


def simulate(
    job: JobSource,
    out: str | PathLike[str],
    *,
    on_round: RoundCallback | None = None,
    workers: int | None = None,
    progress: ProgressListener | None = None,
) -> Result:
    """Run `job`, or its remaining rounds, and write `model.safetensors`, `result.json` and `report.html` to `out`.

    `on_round` is called with each round's record. `workers` caps the training processes; no result depends on it.
    """
    job, progress = load_job(job), progress or ProgressListener()
    with devices.limit_threads(1), open_output(Path(out), experiment := set_up_experiment(job), "none") as output:
        if output.result.ending:
            return output.result
        prepare_accounts(experiment, output, output.directory)
        pool, output.result.pool = _assemble_pool(experiment) if job.pool.alpha else (None, None)
        progress.on_start(output.result)
        with start_worker_pool(WorkerContext(experiment, pool), workers) as worker_pool:
            for round_result in run_rounds(experiment, worker_pool, output):
                progress.on_round(round_result)
                if on_round:
                    on_round(round_result)
        record_privacy_spending(experiment, output.result, output.directory)
        return output.finish_job("target" if has_reached_target(job, output.result.rounds) else "rounds")


def _assemble_pool(experiment: Experiment) -> tuple[Contribution, PoolResult]:
    """Merge every client's contribution, except those whose size is invalid."""
    job, adversary = experiment.job, experiment.adversary
    accepted, withheld = {}, {}
    for client_index, samples in enumerate(experiment.clients):
        contribution = select_contribution(samples, job.pool)
        if adversary:
            contribution = adversary.poison_contribution(contribution, samples, client_index)
        if reason := check_contribution_size(contribution, job):
            withheld[str(client_index)] = reason
        else:
            accepted[str(client_index)] = contribution
    pool = merge_contributions(list(accepted.values()), experiment.schema, job.pool)
    sizes = {client: len(contribution) for client, contribution in accepted.items()}
    return pool, PoolResult(
        sha256=weights.compute_digest(pool.to_bytes()), samples=sum(sizes.values()), given=sizes, withheld=withheld
    )
