"""The column outlier score: how much an update changes weight columns that the other updates barely change.

A column of a weight matrix changes only when its input is active. A backdoor trigger is an input that honest data
rarely has, so learning one changes columns that honest clients do not, however small the update's norm is.
"""

import math

import numpy as np

from fedloom.defences.interface import Candidates
from fedloom.tensors.exact_math import compute_column_norms, compute_median, sum_in_order
from fedloom.tensors.weights import Array

_NORM_FLOOR_FRACTION = 0.02
"""This fraction of the mean column norm is added to each median, so that an unchanged column has a finite ratio."""
_MIN_COLUMNS, _MIN_VALUES = 4, 1024
"""A score sums the largest ratios of 1% of the columns, but of at least this many columns and values."""


def compute_column_scores(candidates: Candidates) -> Array:
    """Return the scores, [parameter, client]. The median client has 1; a parameter that is not scored has 0."""
    scores = np.zeros((len(candidates.layout.parameters), len(candidates)))
    for index, name in enumerate(candidates.layout.parameters):
        if scored_count := _count_scored_columns(shape := candidates.shapes.get(name, ())):
            column_norms = [compute_column_norms(update.changes[name], shape[0]) for update in candidates.updates]
            scores[index] = _score_columns(np.stack(column_norms), scored_count)
    return scores


def _count_scored_columns(shape: tuple[int, ...]) -> int:
    """Return how many columns a score sums, or 0 if that would be more than a tenth of the tensor's columns."""
    if len(shape) < 2 or not math.prod(shape):
        return 0
    column_count = math.prod(shape[1:])
    scored_count = max(column_count // 100, _MIN_COLUMNS, _MIN_VALUES // shape[0])
    return scored_count if 10 * scored_count <= column_count else 0


def _score_columns(column_norms: Array, scored_count: int) -> Array:
    median_norms = compute_median(column_norms.T)[:, 0]
    floor = _NORM_FLOOR_FRACTION * sum_in_order(median_norms, axis=0) / len(median_norms)
    if not floor:
        return np.zeros(len(column_norms))
    ratios = np.sort(column_norms / (median_norms + floor), axis=1)
    totals = sum_in_order(ratios[:, -scored_count:], axis=1)
    scores: Array = totals / compute_median(totals)
    return scores
