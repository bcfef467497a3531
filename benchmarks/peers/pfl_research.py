"""FedAvg in pfl-research: `python -m benchmarks.peers.pfl_research WORKLOAD...`, alone or under torchrun.

Under torchrun, pfl divides both the clients and the test samples among the processes.
"""

import itertools
import sys
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.central_evaluation import CentralEvaluationCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.ops.pytorch_ops import distributed
from pfl.metrics import Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn

from benchmarks.peers.workload import RoundTimings, compute_loss, count_correct, count_labels, load_workload


class Classifier(nn.Module):
    """The job's layers, with the two methods that pfl requires."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Return the training loss."""
        return compute_loss(self.layers, inputs, labels)

    def metrics(self, inputs: Tensor, labels: Tensor) -> dict[str, Weighted]:
        """Return the accuracy, weighted by the number of labels."""
        return {"accuracy": Weighted(count_correct(self.layers, inputs, labels), count_labels(labels))}


def run_workload(path: str) -> None:
    """Run the workload at `path`, and write its timings."""
    workload, record = load_workload(path), RoundTimings()

    def shuffle_samples(client: int) -> Dataset:
        rows = torch.randperm(len(workload.clients[client][1]))
        return Dataset(tuple(part[rows] for part in workload.clients[client]))

    class TimedEvaluation(CentralEvaluationCallback):  # type: ignore[misc]
        def after_central_iteration(self, *args: Any, **kwargs: Any) -> tuple[bool, Any]:
            stop, metrics = super().after_central_iteration(*args, **kwargs)
            record.end_round(metrics.to_simple_dict().get("Central val | accuracy", 0.0))
            return stop, metrics

    module, cohort = Classifier(workload.model), len(workload.cohorts[0])
    sizes = {
        client: len(labels) for client, (_, labels) in workload.clients.items()
    }  # for pfl to balance its processes
    clients = FederatedDataset(shuffle_samples, itertools.cycle(itertools.chain(*workload.cohorts)).__next__, sizes)
    testing = NNEvalHyperParams(local_batch_size=workload.test_batch_size)
    FederatedAveraging().run(
        # Scoring clients on their own samples is extra work. This frequency keeps it to the untimed first round.
        NNAlgorithmParams(
            workload.rounds, evaluation_frequency=workload.rounds, train_cohort_size=cohort, val_cohort_size=0
        ),
        SimulatedBackend(clients, val_data=None),
        PyTorchModel(module, torch.optim.SGD, central_optimizer=torch.optim.SGD(module.parameters(), lr=1.0)),
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=workload.learning_rate,
            local_batch_size=workload.batch_size,
            local_max_grad_norm=workload.max_gradient_norm,
        ),
        testing,
        [TimedEvaluation(Dataset(workload.test), testing)],
        send_metrics_to_platform=False,
    )
    if distributed.global_rank == 0:
        record.write_json(path)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        run_workload(path)
    if distributed.world_size > 1:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
