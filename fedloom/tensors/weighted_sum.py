"""Weighted sums of quantised tensors, with one fixed order of floating-point operations."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from fedloom.tensors.update import QuantisedTensor
from fedloom.tensors.weights import Array, flatten_tensor, is_bfloat16

ChangeBlocks = Iterable[tuple[slice, Array]]
"""One flattened tensor's change as consecutive blocks of floats, each with the slice that it covers.

Blocks are produced on demand, so a large tensor's change never has to exist in float64 all at once. Iterate only once.
"""

_BLOCK_SIZE = 1 << 15
_BFLOAT16_MAX = 2.0**128 - 2.0**120


class WeightedSum:
    """An accumulator for Σ weight × change over `size` values from `offset`. Terms are added in call order."""

    def __init__(self, size: int, offset: int = 0) -> None:
        self.total, self._offset = np.zeros(size), offset

    def add_term(self, change: QuantisedTensor, weight: float) -> None:
        """Add `weight` × `change` to `total`, in blocks that stay in the processor's cache."""
        factor, values = math.ldexp(weight, change.exponent), change.values[self._offset :][: self.total.size]
        for start in range(0, values.size, _BLOCK_SIZE):
            term = values[start : start + _BLOCK_SIZE].astype(np.float64)
            term *= factor
            self.total[start : start + _BLOCK_SIZE] += term


def iterate_weighted_mean(changes: Sequence[QuantisedTensor], weights: Sequence[float], divisor: float) -> ChangeBlocks:
    """Yield Σ weight × change / `divisor`, one block at a time."""
    size = changes[0].values.size
    for start in range(0, size, _BLOCK_SIZE):
        accumulator = WeightedSum(min(_BLOCK_SIZE, size - start), start)
        for change, weight in zip(changes, weights, strict=True):
            accumulator.add_term(change, weight)
        accumulator.total /= divisor
        yield slice(start, start + _BLOCK_SIZE), accumulator.total


def iterate_scaled(values: Array, exponent: int, divisor: float) -> ChangeBlocks:
    """Yield `values` × 2^`exponent` / `divisor` in float64, one block at a time."""
    for start in range(0, values.size, _BLOCK_SIZE):
        span = slice(start, start + _BLOCK_SIZE)
        block = values[span].astype(np.float64)
        yield span, (np.ldexp(block, exponent) if exponent else block) / divisor


def apply_change(tensor: Array, change: ChangeBlocks) -> Array:
    """Return `tensor` + `change` as a new tensor. Finite values are clamped to the range of the tensor's dtype."""
    old_values = flatten_tensor(tensor)
    new_values = np.empty_like(old_values)
    limit = _BFLOAT16_MAX if is_bfloat16(old_values) else float(np.finfo(old_values.dtype).max)
    for span, block in change:
        total = old_values[span].astype(np.float64) + block
        new_values[span] = np.clip(total, -limit, limit, out=total, where=np.isfinite(old_values[span])).astype(
            old_values.dtype
        )
    return new_values.view(tensor.dtype).reshape(tensor.shape)


def round_to_five_bits(factors: Array) -> Array:
    """Round each factor to five significant bits, a relative error of at most 1/32."""
    mantissas, exponents = np.frexp(factors)
    rounded: Array = np.ldexp(np.rint(mantissas * 32), exponents - 5)
    return rounded


def compute_lower_median(tensors: Sequence[Array]) -> Array:
    """Return the element-wise lower median: a value that some client holds, and that no minority can move far."""
    return np.asarray(np.sort(np.stack(tensors), axis=0)[(len(tensors) - 1) // 2])
