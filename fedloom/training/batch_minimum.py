"""A node's minimum number of distinct local samples in each training batch."""

from collections.abc import Iterable, Iterator

import numpy as np

from fedloom.tensors.weights import Array


class BatchMinimum:
    """Extends every batch until it has `min_count` distinct local samples.

    A minimum per round would not be enough. A job can make one step dominate the update through its learning rate,
    weight decay or last partial batch, and other members influence the step count and fill batches with pool samples.
    """

    def __init__(self, min_count: int, rows: Array, digests: Array) -> None:
        """`rows` are the indices of the local samples that count. Those with equal `digests` count once."""
        self.min_count = min_count
        _, first_indices, group_indices = np.unique(digests, return_index=True, return_inverse=True)
        self._distinct_rows = rows[first_indices]
        self._distinct_row_by_row = dict(zip(rows.tolist(), self._distinct_rows[group_indices].tolist(), strict=True))

    @property
    def distinct_count(self) -> int:
        """The number of distinct local samples. `extend_batches` requires at least `min_count`."""
        return len(self._distinct_rows)

    def extend_batches(self, batches: Iterable[Array], rng: np.random.Generator) -> Iterator[Array]:
        """Yield each batch of row indices, followed by as many random local samples as it lacks."""
        for rows in batches:
            present = set(map(self._distinct_row_by_row.get, rows.tolist())) - {None}
            if (missing_count := self.min_count - len(present)) <= 0:
                yield rows
                continue
            candidates = rng.choice(self._distinct_rows, self.min_count, replace=False).tolist()
            yield np.concatenate([rows, [row for row in candidates if row not in present][:missing_count]])
