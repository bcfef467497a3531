"""Merging tensors of fewer than `MIN_GROUP_SIZE` values with their neighbours.

Alone, a small tensor's statistics are too noisy to score, and its inner products would disclose its values.
"""

from collections.abc import Sequence

import numpy as np

from fedloom.defences.interface import Candidates
from fedloom.tensors.exact_math import sum_in_order
from fedloom.tensors.weights import Array

MIN_GROUP_SIZE = 256


def assign_groups(sizes: Sequence[int]) -> list[int]:
    """Return each tensor's group index. A large tensor starts a new group once the current group is large enough.

    Small tensors such as biases thus join the weights before them. A run of small tensors is split each time that it
    fills a group.
    """
    group_indices: list[int] = []
    group_size, has_large = 0, False
    for index, size in enumerate(sizes):
        can_start_group = size >= MIN_GROUP_SIZE or (not has_large and group_size >= MIN_GROUP_SIZE)
        if not group_indices or (
            can_start_group and group_size >= MIN_GROUP_SIZE and sum(sizes[index:]) >= MIN_GROUP_SIZE
        ):
            group_indices.append(group_indices[-1] + 1 if group_indices else 0)
            group_size, has_large = 0, False
        else:
            group_indices.append(group_indices[-1])
        group_size, has_large = group_size + size, has_large or size >= MIN_GROUP_SIZE
    return group_indices


def compute_group_grams(candidates: Candidates) -> tuple[Array, Array]:
    """Return each group's Gram matrix and each tensor's group index. No group mixes parameters and buffers."""
    layout, changes = candidates.layout, candidates.updates[0].changes
    parameter_groups, buffer_groups = (
        assign_groups([changes[name].values.size for name in names]) for names in (layout.parameters, layout.buffers)
    )
    group_indices = np.array(parameter_groups + [parameter_groups[-1] + 1 + group for group in buffer_groups])
    grams = [sum_in_order(candidates.grams[group_indices == group], axis=0) for group in range(group_indices[-1] + 1)]
    return np.stack(grams), group_indices
