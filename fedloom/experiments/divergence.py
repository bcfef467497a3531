"""Weight divergence: the distance between the federated model and one trained centrally on all the data."""

import math
from pathlib import Path

import numpy as np

from fedloom.common.files import write_atomically
from fedloom.data.samples import Samples
from fedloom.experiments.setup import Experiment
from fedloom.job.client_sampling import derive_seed
from fedloom.tensors import weights
from fedloom.tensors.weights import Weights, flatten_tensor
from fedloom.training.loop import fit

_CHECKPOINT_PREFIX = "centralised-"


class CentralisedBaseline:
    """SGD on the union of the clients' samples. Its batch size is the sum of theirs, so it takes as many steps."""

    def __init__(self, experiment: Experiment, work_directory: Path) -> None:
        """Resume from the latest checkpoint in `work_directory`, if there is one."""
        self._experiment, self._work_directory = experiment, work_directory
        self._samples = Samples.from_parts(experiment.clients)
        checkpoint = max(work_directory.glob(f"{_CHECKPOINT_PREFIX}*"), default=None)
        self._round_number = int(checkpoint.name.removeprefix(_CHECKPOINT_PREFIX)) if checkpoint else 0
        self._weights: Weights = (
            weights.from_bytes(checkpoint.read_bytes()) if checkpoint else experiment.initial_weights
        )

    def compute_divergence(self, round_number: int, federated_weights: Weights) -> float | None:
        """Return ‖W_fed − W_sgd‖ / ‖W_sgd‖ over the parameters after `round_number`, or None if it is undefined."""
        if self._round_number > round_number:
            self._round_number, self._weights = 0, self._experiment.initial_weights
        while self._round_number < round_number:
            self._train_next_round()
        squared_distance = squared_norm = 0.0
        for name in self._experiment.torch_model.layout.parameters:
            centralised = flatten_tensor(self._weights[name]).astype(np.float64)
            squared_distance += np.square(
                flatten_tensor(federated_weights[name]).astype(np.float64) - centralised
            ).sum()
            squared_norm += np.square(centralised).sum()
        return math.sqrt(squared_distance / squared_norm) if squared_norm and math.isfinite(squared_distance) else None

    def _train_next_round(self) -> None:
        job, self._round_number = self._experiment.job, self._round_number + 1
        overrides = {"batch_size": job.train.batch_size * job.client_count, "proximal": 0.0}
        settings = job.train.apply_schedule(self._round_number).model_copy(update=overrides)
        seed = derive_seed(job, "sgd", self._round_number)
        self._weights = fit(self._experiment.torch_model, self._weights, self._samples, settings, seed)
        checkpoint = self._work_directory / f"{_CHECKPOINT_PREFIX}{self._round_number:06}"
        write_atomically(checkpoint, weights.to_bytes(self._weights))
        for stale_checkpoint in set(self._work_directory.glob(f"{_CHECKPOINT_PREFIX}*")) - {checkpoint}:
            stale_checkpoint.unlink()
