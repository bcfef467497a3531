"""Robust federated aggregation (Pillutla et al., 2022): the geometric median, by smoothed Weiszfeld steps.

The median is a weighted mean of the updates, so its distances to them follow from their Gram matrix.
"""

import numpy as np

from fedloom.defences.interface import Candidates, Ruling
from fedloom.tensors.exact_math import sum_in_order

_ITERATION_COUNT = 20
_SMOOTHING = 1e-6


def filter_updates(candidates: Candidates) -> Ruling:
    """Return the weights whose weighted mean approximates the geometric median."""
    gram, weights = candidates.model_gram, np.ones(len(candidates))
    for _ in range(_ITERATION_COUNT):
        weights /= sum_in_order(weights, axis=0)
        products = sum_in_order(gram * weights, axis=1)
        squared_distances = np.diagonal(gram) - 2 * products + sum_in_order(products * weights, axis=0)
        weights = 1 / np.maximum(np.sqrt(np.maximum(squared_distances, 0)), _SMOOTHING)
    return Ruling(weights=weights)
