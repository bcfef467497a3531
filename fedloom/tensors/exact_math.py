"""Inner products, norms and distances of updates, with the same bits on any processor and thread count."""

from collections.abc import Sequence

import numpy as np

from fedloom.tensors.update import QuantisedTensor, Update
from fedloom.tensors.weights import Array

_BLOCK_SIZE = 1 << 16
"""The number of values converted to float64 at once: 512 KiB, which stays in the processor's cache."""


def compute_gram_matrix(rows: Sequence[QuantisedTensor]) -> Array:
    """Return all inner products of `rows`.

    A product of two 16-bit integers is at most 2^30, and a block has far fewer than 2^22 columns. So every partial
    sum is an integer that float64 represents exactly, in whatever order BLAS adds the products.
    """
    size = rows[0].values.size
    column_count = max(2048, _BLOCK_SIZE // len(rows))
    buffer = np.empty((len(rows), min(column_count, size)))
    total = np.zeros((len(rows), len(rows)), np.int64)
    for start in range(0, size, column_count):
        block = buffer[:, : size - start]
        for block_row, row in zip(block, rows, strict=True):
            block_row[:] = row.values[start : start + column_count]
        total += (block @ block.T).astype(np.int64)
    exponents = np.array([row.exponent for row in rows], np.int32)
    products: Array = np.ldexp(total.astype(np.float64), exponents[:, None] + exponents)
    return products


def compute_gram_matrices(updates: Sequence[Update], names: Sequence[str]) -> Array:
    """Return the Gram matrix of each tensor in `names`, [tensor, client, client]."""
    return np.stack([compute_gram_matrix([update.changes[name] for update in updates]) for name in names])


def compute_squared_norm(tensor: QuantisedTensor) -> float:
    """Return the squared Euclidean norm, with the bits of a Gram matrix's diagonal."""
    return float(compute_gram_matrix([tensor])[0, 0])


def compute_distances(grams: Array) -> Array:
    """Return the Euclidean distances that one Gram matrix, or a stack of them, implies."""
    squared_norms = np.diagonal(grams, axis1=-2, axis2=-1)
    distances: Array = np.sqrt(np.maximum(squared_norms[..., :, None] + squared_norms[..., None, :] - 2 * grams, 0))
    return distances


def compute_median(values: Array) -> Array:
    """Return the median along the last axis, which is kept with length one."""
    ordered, count = np.sort(values, axis=-1), values.shape[-1]
    median: Array = (ordered[..., [(count - 1) // 2]] + ordered[..., [count // 2]]) / 2
    return median


def sum_in_order(values: Array, axis: int) -> Array:
    """Return the sum from first to last along `axis`. The order of `numpy.sum` depends on the processor."""
    total: Array = np.take(np.add.accumulate(values, axis=axis), -1, axis=axis)
    return total


def compute_column_norms(change: QuantisedTensor, row_count: int) -> Array:
    """Return the norm of each column of a tensor whose first axis has `row_count` entries. The sums are exact."""
    matrix = change.values.reshape(row_count, -1)
    norms: Array = np.ldexp(np.sqrt(np.einsum("ij,ij->j", matrix, matrix, dtype=np.int64)), change.exponent)
    return norms
