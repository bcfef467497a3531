"""Adding the shared pool to a client's samples. The global model supplies the labels of an unlabelled pool."""

import numpy as np

from fedloom.data.pool.contributions import Contribution
from fedloom.data.pool.trimming import compute_pixel_range
from fedloom.data.samples import Samples, hash_samples
from fedloom.tensors.weights import Array, Weights
from fedloom.training.torch_model import TorchModel

WARM_UP_ROUNDS = 2
"""An unlabelled pool is unused for this many rounds, while the global model's pseudo-labels are uninformative."""


class PoolMixer:
    """Adds one job's pool to the samples of any client that trains in this process."""

    def __init__(self, pool: Contribution, torch_model: TorchModel) -> None:
        self._pool, self._torch_model = pool, torch_model
        self._pool_hashes = hash_samples(pool.inputs)
        self._pixel_range = compute_pixel_range(pool.inputs) if pool.labels is None else None
        self._new_rows_by_client: dict[int, Array] = {}
        self._cached_pseudo_labels: tuple[int, Array] | None = None

    def extend_samples(
        self, local_samples: Samples, client_index: int, round_number: int, global_weights: Weights
    ) -> Samples:
        """Return `local_samples` followed by the pool samples that are not among them.

        With an unlabelled pool, all labels become rows of class probabilities.
        """
        rows, pool = self._find_new_rows(local_samples, client_index), self._pool
        if not len(rows) or (pool.labels is None and round_number <= WARM_UP_ROUNDS):
            return local_samples
        if pool.labels is None:
            pseudo_labels = self._compute_pseudo_labels(round_number, global_weights)
            one_hot_labels = np.zeros((len(local_samples), pseudo_labels.shape[1]), np.float32)
            one_hot_labels[np.arange(len(local_samples)), local_samples.labels] = 1
            labels = np.concatenate([one_hot_labels, pseudo_labels[rows] * _compute_loss_weight(local_samples.labels)])
        else:
            labels = np.concatenate([local_samples.labels, pool.labels[rows]])
        return Samples(np.concatenate([local_samples.inputs, pool.inputs[rows]]), labels)

    def _find_new_rows(self, local_samples: Samples, client_index: int) -> Array:
        """Return the pool rows that the client lacks. Its images are clipped as the pool's were, so hashes match."""
        if client_index not in self._new_rows_by_client:
            inputs = local_samples.inputs.clip(*self._pixel_range) if self._pixel_range else local_samples.inputs
            self._new_rows_by_client[client_index] = np.flatnonzero(~np.isin(self._pool_hashes, hash_samples(inputs)))
        return self._new_rows_by_client[client_index]

    def _compute_pseudo_labels(self, round_number: int, global_weights: Weights) -> Array:
        """Return the global model's class probabilities for the pool, computed once a round.

        Non-finite scores are replaced, or one sample that overflows the model would spoil every client's update.
        """
        if self._cached_pseudo_labels is None or self._cached_pseudo_labels[0] != round_number:
            scores = self._torch_model.predict_scores(global_weights, self._pool.inputs)
            self._cached_pseudo_labels = round_number, scores.nan_to_num().softmax(dim=1).numpy()
        return self._cached_pseudo_labels[1]


def _compute_loss_weight(local_labels: Array) -> float:
    """Return a pool sample's loss weight: from about 1, to 3 for a one-class client, which forgets other classes."""
    return 1 + 2 * float(np.bincount(local_labels).max() / len(local_labels)) ** 2
