"""The tasks of a simulated round that run a model. Any worker can execute any of them."""

from pathlib import Path

from fedloom.aggregation import AggregationReport
from fedloom.data.pool.contributions import Contribution
from fedloom.experiments.privacy_accounts import open_client_account
from fedloom.experiments.setup import Experiment
from fedloom.metrics.outcomes import SampleOutcomes
from fedloom.tensors.update import Update
from fedloom.tensors.weights import Weights
from fedloom.training.client import TrainingClient
from fedloom.training.evaluation import evaluate_model
from fedloom.training.update_validation import check_accuracy, check_format


class WorkerContext:
    """The data and the model that one worker uses for all of its tasks."""

    def __init__(self, experiment: Experiment, pool: Contribution | None) -> None:
        self.experiment, self.pool = experiment, pool
        self._client = TrainingClient(experiment.job, experiment.torch_model, pool, experiment.adversary)
        self._held_out_sets = [experiment.test[rows] for rows in experiment.held_out.values()]

    def train_client(
        self,
        model: Weights,
        round_number: int,
        client_index: int,
        previous_report: AggregationReport | None,
        output_directory: Path,
    ) -> tuple[Update, str | None]:
        """Return a client's update, and its rejection reason if no quorum of organisations would permit it."""
        job, torch_model = self.experiment.job, self.experiment.torch_model
        account = open_client_account(self.experiment, output_directory, client_index)
        samples = self.experiment.clients[client_index]
        update = self._client.train_round(round_number, client_index, model, samples, previous_report, account)
        if reason := check_format(job, torch_model.layout, model, update):
            return update, reason
        votes = (check_accuracy(job, torch_model, model, update, held_out) for held_out in self._held_out_sets)
        reasons = list(filter(None, votes))
        return update, reasons[0] if 2 * len(reasons) >= len(self._held_out_sets) else None

    def evaluate_model(self, model: Weights, rows: slice) -> SampleOutcomes:
        """Evaluate `model` on `rows` of the test set."""
        return evaluate_model(self.experiment.torch_model, model, self.experiment.test[rows], self.experiment.adversary)
