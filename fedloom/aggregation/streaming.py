"""Plain FedAvg in constant memory: updates are summed as they arrive, with the bits of `PlaintextUpdates`."""

import numpy as np

from fedloom.aggregation.interface import AggregationPlan, RoundUpdates, get_client_weight
from fedloom.aggregation.state import ServerState
from fedloom.job import BaseJob
from fedloom.tensors.exact_math import compute_squared_norm
from fedloom.tensors.update import Update
from fedloom.tensors.weighted_sum import ChangeBlocks, WeightedSum, iterate_scaled
from fedloom.tensors.weights import Array, flatten_tensor


class StreamingUpdates(RoundUpdates):
    """Updates of which only a running weighted sum, the squared norms and the metadata are kept.

    The sum is formed before the round is planned, so it serves only a plan that accepts every update, unclipped and
    with the weights of `federation.weighting`.
    """

    def __init__(self, job: BaseJob, state: ServerState) -> None:
        super().__init__(state.layout, {})
        self._job = job
        self._sums = {name: WeightedSum(flatten_tensor(state.model[name]).size) for name in self.layout.averaged}
        self._weights: list[int] = []
        self._squared_norms: list[list[float]] = []

    def add_update(self, client_index: int, update: Update) -> None:
        """Add `update` to the sum, without keeping its values. Calls must be in ascending order of `client_index`."""
        weight = get_client_weight(self._job, update)
        for name, accumulator in self._sums.items():
            accumulator.add_term(update.changes[name], weight)
        self._weights.append(weight)
        self._squared_norms.append([compute_squared_norm(update.changes[name]) for name in self._sums])
        self.client_indices.append(client_index)
        self.updates.append(Update({}, update.integer_buffers, update.sample_count))

    def compute_gram_matrices(self) -> Array:
        """Raise ValueError: the values that they need are not kept."""
        raise ValueError("Streamed updates have no Gram matrices. Register the defence with compares_updates=True.")

    def compute_squared_norms(self) -> Array:
        """Return the norms that `add_update` recorded."""
        return np.array(self._squared_norms).T

    def compute_mean_changes(self, plan: AggregationPlan) -> dict[str, ChangeBlocks]:
        """Divide the running sums. Raise ValueError if `plan` asks for other sums."""
        if plan.weights.tolist() != self._weights or (plan.clips != 1).any():
            raise ValueError(
                "Streamed updates cannot be rejected, reweighted or clipped. Register the defence with "
                "compares_updates=True."
            )
        return {name: iterate_scaled(each.total, 0, plan.total_weight) for name, each in self._sums.items()}
