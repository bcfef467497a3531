"""The default defence's state: running means for each client, updated only in rounds in which it is not a suspect."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np

from fedloom.defences.interface import DefenceState
from fedloom.defences.update_statistics import UpdateStatistics
from fedloom.tensors.weights import Array

NEW_CLIENT_NORM_RATIO, MAX_EXPECTED_NORM_RATIO = 1.3, 4.0
MAX_NORM_GROWTH = 1.2
"""A norm enters the running mean at no more than this times the expected one, so a missed attack barely raises it."""
NEW_CLIENT_STATE = (0.0, 0.1, 0.0, 0.5, 1.0, 0.0, 0.0)


@dataclass(frozen=True)
class ClientHistory:
    """One array per field, indexed by position. The fields' order is that of the signed defence state."""

    norm: Array
    """The running mean of the update's norm; 0 before the first update."""
    norm_deviation: Array
    """The running mean of the norm's relative deviation from `norm`."""
    column_score: Array
    """The running mean of the largest column outlier score, which is at least 1."""
    column_score_deviation: Array
    """The running mean of that score's relative deviation from `column_score`."""
    max_similarity: Array
    """The running mean of the largest similarity to another client."""
    consensus_cosine: Array
    """The running mean of the cosine with the sum of the other updates."""
    consecutive_suspect_rounds: Array
    """The number of consecutive rounds in which the client was a suspect, readmissions included."""

    @classmethod
    def from_state(cls, defence_state: DefenceState, client_indices: Sequence[int]) -> Self:
        """Load the history of `client_indices`, with `NEW_CLIENT_STATE` for those that have none."""
        return cls(*np.array([defence_state.get(client_index, NEW_CLIENT_STATE) for client_index in client_indices]).T)

    def to_state(self, client_indices: Sequence[int]) -> DefenceState:
        """Return the history as one tuple for each of `client_indices`."""
        return dict(zip(client_indices, map(tuple, np.stack(astuple(self), axis=1).tolist()), strict=True))

    @property
    def is_known(self) -> Array:
        """Whether the client has a recorded norm."""
        return self.norm > 0

    def compute_expected_norm_ratio(self, statistics: UpdateStatistics) -> Array:
        """Return each client's expected ratio to the typical norm: above 1 if it has always been larger than others."""
        ratios = np.clip(self.norm / statistics.typical_norm, 1, MAX_EXPECTED_NORM_RATIO)
        return np.where(self.is_known, ratios, NEW_CLIENT_NORM_RATIO)

    def compute_opposition_factor(self, max_factor: float) -> Array:
        """Return 1 where `consensus_cosine` is not negative, rising to `max_factor` as it approaches −1."""
        factors: Array = 1 / np.clip(1 + self.consensus_cosine, 1 / max_factor, 1)
        return factors

    def record_round(self, statistics: UpdateStatistics, column_score: Array, is_suspect: Array) -> Self:
        """Return the history after this round. For a suspect, only `consecutive_suspect_rounds` changes."""

        def update_mean(mean: Array, value: Array, rate: float, initial: Array) -> Array:
            return np.where(is_suspect, mean, np.where(self.is_known, mean + rate * (value - mean), initial))

        norm, similarity = statistics.mean_norm_ratio * statistics.typical_norm, statistics.similarity.max(axis=1)
        max_norm = MAX_NORM_GROWTH * self.compute_expected_norm_ratio(statistics) * statistics.typical_norm
        norm_deviation = _compute_relative_deviation(self.norm, norm)
        score_deviation = _compute_relative_deviation(self.column_score, column_score)
        return type(self)(
            update_mean(self.norm, np.minimum(norm, max_norm), 0.5, initial=norm),
            update_mean(self.norm_deviation, norm_deviation, 0.25, initial=self.norm_deviation),
            update_mean(self.column_score, column_score, 0.25, initial=column_score),
            update_mean(self.column_score_deviation, score_deviation, 0.2, initial=self.column_score_deviation),
            update_mean(self.max_similarity, similarity, 0.2, initial=similarity),
            update_mean(self.consensus_cosine, statistics.consensus_cosine, 0.2, initial=self.consensus_cosine),
            np.where(is_suspect, self.consecutive_suspect_rounds + 1, 0),
        )


def _compute_relative_deviation(first: Array, second: Array) -> Array:
    """Return the absolute difference as a fraction of the larger value."""
    deviation: Array = np.abs(first - second) / np.maximum(np.maximum(first, second), 1e-100)
    return deviation
