"""Clipping each pixel of an unlabelled pool to the range that most contributions have for it.

Pseudo-labelling would give a triggered image that resembles one class that class, and so teach the backdoor. Clipping
removes a trigger from the pixels that are blank in most contributions.
"""

from collections.abc import Sequence

import numpy as np

from fedloom.tensors.weights import Array

_MIN_CONTRIBUTIONS, _MIN_IMAGES = 3, 32
"""A range estimated from fewer contributions, or from fewer images in one, is unreliable."""


def trim_contributions(contributions: Sequence[Array]) -> Sequence[Array]:
    """Clip the contributions' inputs to their median pixel range, if most of them have enough images."""
    ranges = [pixel_range for inputs in contributions if (pixel_range := compute_pixel_range(inputs))]
    if len(ranges) < _MIN_CONTRIBUTIONS or 2 * len(ranges) <= len(contributions):
        return contributions
    median_index = len(ranges) // 2
    lower_bounds = np.sort([minima for minima, _ in ranges], axis=0)[-1 - median_index]
    upper_bounds = np.sort([maxima for _, maxima in ranges], axis=0)[median_index]
    return [inputs.clip(lower_bounds, upper_bounds) for inputs in contributions]


def compute_pixel_range(inputs: Array) -> tuple[Array, Array] | None:
    """Return each pixel's minimum and maximum, or None unless `inputs` are at least `_MIN_IMAGES` uint8 images."""
    if inputs.dtype != np.uint8 or inputs.ndim != 4 or len(inputs) < _MIN_IMAGES:
        return None
    return inputs.min(axis=0), inputs.max(axis=0)
