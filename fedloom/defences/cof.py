"""The connectivity-based outlier factor (Tang et al., 2002), with every other point as a neighbour.

As in PyOD, a point's chain visits the others in order of their distance from that point.
"""

import numpy as np

from fedloom.tensors.exact_math import sum_in_order
from fedloom.tensors.weights import Array


def compute_cof_scores(distances: Array) -> Array:
    """Return each point's score, given a stack of distance matrices. If all points coincide, they score 0."""
    matrix_count, point_count, _ = distances.shape
    neighbour_count = point_count - 1
    matrix, point = np.arange(matrix_count)[:, None], np.arange(point_count)
    order = np.argsort(distances, axis=-1, kind="stable")

    chain_distances = distances.copy()  # [matrix, point, other]: from the point's chain so far to the other point
    chaining_distances = np.zeros((matrix_count, point_count))
    for step in range(1, point_count):
        visited = order[:, :, step]
        chaining_distances += chain_distances[matrix, point, visited] * (
            2 * (point_count - step) / (point_count * neighbour_count)
        )
        np.minimum(chain_distances, distances[matrix, visited], out=chain_distances)

    others_total = sum_in_order(chaining_distances, axis=1)[:, None] - chaining_distances
    scores: Array = np.divide(
        chaining_distances * neighbour_count,
        others_total,
        out=np.zeros_like(chaining_distances),
        where=others_total > 0,
    )
    return scores
