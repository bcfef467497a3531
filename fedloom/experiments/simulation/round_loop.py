"""The simulated round loop: train, aggregate, evaluate and record."""

import math
import time
from collections.abc import Iterator

from fedloom.aggregation import AggregationReport, ServerState, compute_round
from fedloom.aggregation.rules import get_rules
from fedloom.experiments.divergence import CentralisedBaseline
from fedloom.experiments.output import JobOutput
from fedloom.experiments.setup import Experiment
from fedloom.experiments.simulation.update_collector import UpdateCollector
from fedloom.experiments.simulation.worker_context import WorkerContext
from fedloom.experiments.simulation.worker_pool import WorkerPool
from fedloom.job import Job
from fedloom.metrics import Counts
from fedloom.metrics.outcomes import SampleOutcomes
from fedloom.metrics.results import RoundResult
from fedloom.metrics.round_summary import summarise_round
from fedloom.tensors import weights
from fedloom.training.torch_model import PREDICTION_BATCH_SIZE

_REORDER_WINDOW = 64


def run_rounds(experiment: Experiment, worker_pool: WorkerPool, output: JobOutput) -> Iterator[RoundResult]:
    """Run the rounds that `output` lacks, and yield each one's result after adding it to `output`."""
    job, start_time = experiment.job, time.perf_counter()
    baseline = CentralisedBaseline(experiment, output.work_directory) if job.measure.divergence else None
    state = ServerState.from_report(
        experiment.torch_model.layout,
        weights.from_bytes(output.model_content),
        output.last_report,
        output.result.rules_version,
    )
    worker_pool.set_model(state.model, output.model_content)
    next_round = None
    while len(output.result.rounds) < job.rounds and not has_reached_target(job, output.result.rounds):
        current_round = next_round or _RunningRound(experiment, worker_pool, output, state)
        state, report = current_round.finish_round()
        worker_pool.set_model(state.model, model_bytes := weights.to_bytes(state.model))
        evaluation_tasks = _split_evaluation(experiment, worker_pool.worker_count)
        evaluations = worker_pool.submit_tasks(WorkerContext.evaluate_model, evaluation_tasks)
        can_overlap = _can_overlap_next_round(job, state.round_number)
        next_round = _RunningRound(experiment, worker_pool, output, state) if can_overlap else None
        model_digest = weights.compute_digest(model_bytes)
        divergence = baseline.compute_divergence(state.round_number, state.model) if baseline else None
        counts, end_time = _count_outcomes(experiment, dict(evaluations)), time.perf_counter()
        summary = summarise_round(
            selected=current_round.client_indices, refused=current_round.refused, report=report, counts=counts
        )
        result = summary.to_round_result(
            round_number=state.round_number,
            seconds=end_time - start_time,
            model_sha256=model_digest,
            weight_divergence=divergence,
        )
        output.add_round(result, model_bytes, report)
        start_time = end_time
        yield result


def has_reached_target(job: Job, rounds: list[RoundResult]) -> bool:
    """Return whether the last of `rounds` reached the job's `target_accuracy`."""
    return bool(rounds and job.target_accuracy and (rounds[-1].accuracy or 0) >= job.target_accuracy)


def _can_overlap_next_round(job: Job, round_number: int) -> bool:
    """Return whether the next round may train while this one is evaluated.

    Not with a privacy budget: an interrupt would discard training that has already spent some of it.
    """
    return round_number < job.rounds and not job.target_accuracy and not job.privacy.budget


class _RunningRound:
    """The round after `state`. The constructor submits its training tasks to the workers."""

    def __init__(self, experiment: Experiment, worker_pool: WorkerPool, output: JobOutput, state: ServerState) -> None:
        self._job, self._state, round_number = experiment.job, state, state.round_number + 1
        organisations = experiment.client_organisations
        self.client_indices = get_rules(state.rules_version).sample_clients(experiment.job, round_number, organisations)
        # Clients read only the mean sample count, so the rest of the report is not sent to the workers.
        previous_report = AggregationReport(round_number=state.round_number, mean_sample_count=state.mean_sample_count)
        tasks = {
            client_index: (round_number, client_index, previous_report, output.directory)
            for client_index in _order_clients(experiment, self.client_indices)
        }
        self._collector = UpdateCollector(
            experiment, state, {index: organisations[index] for index in self.client_indices}
        )
        self.refused = self._collector.refused
        self._results = worker_pool.submit_tasks(WorkerContext.train_client, tasks)

    def finish_round(self) -> tuple[ServerState, AggregationReport]:
        """Wait for every client, and compute the round."""
        for client_index, (update, rejection_reason) in self._results:
            self._collector.add_result(client_index, update, rejection_reason)
        return compute_round(self._job, self._state, self._collector.build_round_updates())


def _order_clients(experiment: Experiment, client_indices: list[int]) -> Iterator[int]:
    """Yield large clients first, so that the workers finish together.

    Clients are reordered only within a window, because a streamed update is held until all lower indices have arrived.
    """
    for start in range(0, len(client_indices), _REORDER_WINDOW):
        window = client_indices[start : start + _REORDER_WINDOW]
        yield from sorted(window, key=lambda client_index: -len(experiment.clients[client_index]))


def _split_evaluation(experiment: Experiment, worker_count: int) -> dict[int, tuple[slice]]:
    """Split the test set into tasks of whole batches, so that no score depends on `worker_count`."""
    row_count = math.ceil(len(experiment.test) / PREDICTION_BATCH_SIZE / worker_count) * PREDICTION_BATCH_SIZE
    return {start: (slice(start, start + row_count),) for start in range(0, len(experiment.test), row_count)}


def _count_outcomes(experiment: Experiment, outcomes_by_start: dict[int, SampleOutcomes]) -> dict[str, Counts]:
    outcomes = SampleOutcomes.from_parts(outcomes_by_start[start] for start in sorted(outcomes_by_start))
    class_count = experiment.schema.class_count
    return {name: outcomes.compute_counts(class_count, rows) for name, rows in experiment.held_out.items()}
