"""A round's updates in plaintext, all in memory or in mapped files."""

import numpy as np

from fedloom.aggregation.interface import AggregationPlan, RoundUpdates
from fedloom.tensors.exact_math import compute_gram_matrices, compute_squared_norm
from fedloom.tensors.weighted_sum import ChangeBlocks, iterate_weighted_mean
from fedloom.tensors.weights import Array, Weights


class PlaintextUpdates(RoundUpdates):
    """Updates whose values are all available."""

    _grams: Array | None = None

    def compute_gram_matrices(self) -> Array:
        """Compute the exact Gram matrices, once."""
        if self._grams is None:
            self._grams = compute_gram_matrices(self.updates, self.layout.averaged)
        return self._grams

    def compute_squared_norms(self) -> Array:
        """Use the Gram matrices only if the defence asked for them: FedAvg may have too many clients for those."""
        if self._grams is not None:
            return super().compute_squared_norms()
        return np.array(
            [[compute_squared_norm(update.changes[name]) for update in self.updates] for name in self.layout.averaged]
        )

    def compute_mean_changes(self, plan: AggregationPlan) -> dict[str, ChangeBlocks]:
        """Sum the accepted updates in order of client index, one block at a time."""
        accepted = [self.updates[position] for position in plan.accepted_positions]
        return {
            name: iterate_weighted_mean(
                [update.changes[name] for update in accepted], (plan.weights * clips).tolist(), plan.total_weight
            )
            for name, clips in zip(self.layout.averaged, plan.clips, strict=True)
        }

    def get_shapes(self, model: Weights) -> dict[str, tuple[int, ...]]:
        """Return the shape of every parameter."""
        return {name: model[name].shape for name in self.layout.parameters}
