"""The integer weights of the one sum that a secret-shared round reveals.

A sum hides its terms only if their weights are similar in magnitude and have few bits. With weights 1 and 65,536 the
two updates occupy separate bits of the sum; with 30-bit weights, recovering them is a small knapsack problem. An
organisation knows its own nodes' terms, so the condition must hold among the nodes outside each organisation. The rule
reads only the weights and the exponents that nodes declare, so falsifying the Gram matrices does not bypass it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedloom.tensors.update import MIN_EXPONENT
from fedloom.tensors.weighted_sum import round_to_five_bits
from fedloom.tensors.weights import Array

MAX_WEIGHT_RATIO = 8
"""Outside any organisation, at least `min_mix` weights are at least 1/MAX_WEIGHT_RATIO of the largest."""
_REFERENCE_BITS = 7


@dataclass(frozen=True)
class MixingPolicy:
    """The requirement that a revealed sum mixes `min_mix` nodes from outside each of the three organisations."""

    min_mix: int
    organisation_indices: Mapping[int, int]
    """Each client's organisation, from 0 to 2, by client index."""

    def can_mix(self, weights: Array, client_indices: Sequence[int]) -> bool:
        """Return whether enough of the clients have a positive weight for their sum to be revealed."""
        return self._compute_reference_weight(weights, client_indices) > 0

    def quantise_weights(self, weights: Array, exponents: Array, client_indices: Sequence[int]) -> tuple[Array, int]:
        """Return integers below 1,024 and a unit exponent, such that integer × 2^unit ≈ weight × 2^exponent.

        Larger products are capped at `MAX_WEIGHT_RATIO` times the reference weight. All integers are zero if too few
        clients have a non-zero change.
        """
        factors = np.where(exponents > MIN_EXPONENT, np.ldexp(round_to_five_bits(weights), exponents), 0)
        reference = self._compute_reference_weight(factors, client_indices)
        unit_exponent = math.frexp(reference)[1] - _REFERENCE_BITS
        capped = np.minimum(factors, MAX_WEIGHT_RATIO * reference)
        return np.rint(np.ldexp(capped, -unit_exponent)).astype(np.int64), unit_exponent

    def _compute_reference_weight(self, weights: Array, client_indices: Sequence[int]) -> float:
        """Return the largest weight that `min_mix` clients reach outside each organisation, or zero."""
        owners = [self.organisation_indices[client_index] for client_index in client_indices]
        outside = (np.sort(weights[np.not_equal(owners, organisation)]) for organisation in range(3))
        return min(float(others[-self.min_mix]) if len(others) >= self.min_mix else 0.0 for others in outside)
