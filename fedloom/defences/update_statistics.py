"""Statistics of each update relative to the others in its round, computed from Gram matrices alone."""

from dataclasses import dataclass

import numpy as np

from fedloom.tensors.exact_math import compute_median, sum_in_order
from fedloom.tensors.weights import Array

CLIP_RATIO = 1.5
"""A tensor group is clipped to this multiple of the round's median norm."""

_MIN_CLIENTS_FOR_SIMILARITY = 5
_EPSILON = 1e-100


@dataclass(frozen=True)
class UpdateStatistics:
    """One round's statistics. Arrays are indexed by position unless their docstring says otherwise."""

    typical_norm: float
    """The norm of an update that has the median norm in each parameter group."""
    norm_ratios: Array
    """[group, client]: the norm divided by the round's median."""
    mean_norm_ratio: Array
    """The mean of `norm_ratios` over the parameter groups."""
    max_parameter_ratio: Array
    max_buffer_ratio: Array
    consensus_cosine: Array
    """The cosine with the sum of the other updates."""
    similarity: Array
    """[client, client]: the cosine, rescaled so that the two clients' median cosine with all others gives 0."""


def compute_update_statistics(grams: Array, parameter_group_count: int) -> UpdateStatistics:
    """Compute the statistics from `grams`, of which the first `parameter_group_count` are of parameters.

    A group whose median norm is zero has norm ratios, for clipping, but is in no statistic that can cause a rejection.
    """
    group_norms = np.sqrt(np.diagonal(grams, axis1=1, axis2=2))
    medians, client_count = compute_median(group_norms), group_norms.shape[1]
    parameter_medians = medians[:parameter_group_count]
    typical_norm = max(float(np.sqrt(sum_in_order(parameter_medians * parameter_medians, axis=0)[0])), _EPSILON)
    norm_ratios = group_norms / np.where(medians > 0, medians, typical_norm / 10)
    changed_groups = np.flatnonzero(medians[:, 0] > 0)
    parameter_groups = changed_groups[changed_groups < parameter_group_count]
    buffer_groups = changed_groups[changed_groups >= parameter_group_count]
    no_similarity = np.zeros((client_count, client_count))
    if not len(parameter_groups):
        zeros = np.zeros(client_count)
        return UpdateStatistics(typical_norm, norm_ratios, zeros, zeros, zeros, zeros, no_similarity)

    units = medians[parameter_groups, :, None]  # dividing by these gives each group equal weight
    products = sum_in_order(grams[parameter_groups] / (units * units), axis=0) / len(parameter_groups)
    norms = np.maximum(np.sqrt(np.diagonal(products)), _EPSILON)
    cosines = products / (norms * norms[:, None])
    return UpdateStatistics(
        typical_norm,
        norm_ratios,
        mean_norm_ratio=sum_in_order(norm_ratios[parameter_groups], axis=0) / len(parameter_groups),
        max_parameter_ratio=norm_ratios[parameter_groups].max(axis=0),
        max_buffer_ratio=norm_ratios[buffer_groups].max(axis=0, initial=0),
        consensus_cosine=_compute_consensus_cosines(cosines, np.minimum(norms, CLIP_RATIO)),
        similarity=_compute_similarity(cosines) if client_count >= _MIN_CLIENTS_FOR_SIMILARITY else no_similarity,
    )


def _compute_consensus_cosines(cosines: Array, norms: Array) -> Array:
    projections = sum_in_order(cosines * norms, axis=1)  # of the sum of all updates onto each one
    others_squared_norms = sum_in_order(projections * norms, axis=0) - 2 * projections * norms + norms * norms
    consensus_cosine: Array = (projections - norms) / np.sqrt(np.maximum(others_squared_norms, _EPSILON))
    return consensus_cosine


def _compute_similarity(cosines: Array) -> Array:
    off_diagonal = ~np.eye(len(cosines), dtype=bool)
    median_cosines = compute_median(cosines[off_diagonal].reshape(len(cosines), -1))
    baseline = np.clip((median_cosines + median_cosines.T) / 2, 0, 0.999)
    return np.where(off_diagonal, (cosines - baseline) / (1 - baseline), 0)
