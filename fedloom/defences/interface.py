"""A defence's input (`Candidates`) and its result (`Ruling`).

A client's position is its index in `Candidates.client_indices`. Arrays and `Ruling.rejected` are indexed by position;
the defence state is keyed by client index, because positions change between rounds.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedloom.job import BaseJob
from fedloom.tensors.exact_math import compute_gram_matrices, compute_median, sum_in_order
from fedloom.tensors.update import Update, dequantise_tensor
from fedloom.tensors.weights import Array, Layout

DefenceState = Mapping[int, tuple[float, ...]]
"""The numbers that a defence keeps between rounds, by client index."""


@dataclass(frozen=True)
class Candidates:
    """A defence's input: one round's permitted updates, in order of client index."""

    job: BaseJob
    round_number: int
    layout: Layout
    client_indices: Sequence[int]
    updates: Sequence[Update]
    defence_state: DefenceState
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict, kw_only=True)
    """Each parameter's shape if the defence may read values inside tensors; empty in the private modes."""
    gram_source: Callable[[], Array] | None = field(default=None, kw_only=True)
    """Supplies `grams`. If None, they are computed from `updates`."""

    def __len__(self) -> int:
        return len(self.client_indices)

    @cached_property
    def grams(self) -> Array:
        """The exact inner products of the clients' changes, [tensor, client, client], for `Layout.averaged`."""
        return self.gram_source() if self.gram_source else compute_gram_matrices(self.updates, self.layout.averaged)

    @property
    def squared_norms(self) -> Array:
        """The squared norms of the clients' changes, [tensor, client], for `Layout.averaged`."""
        return np.diagonal(self.grams, axis1=1, axis2=2)

    @property
    def layer_grams(self) -> Array:
        """The Gram matrices of `Layout.parameters` only."""
        return self.grams[: len(self.layout.parameters)]

    @property
    def model_gram(self) -> Array:
        """The Gram matrix of all parameters concatenated into one vector."""
        return sum_in_order(self.layer_grams, axis=0)

    @property
    def sample_counts(self) -> Array:
        """Each client's sample count, capped at `federation.max_samples`."""
        return np.array([min(u.sample_count, self.job.federation.max_samples) for u in self.updates], np.float64)

    def cap_sample_counts(self, max_ratio: float) -> Array:
        """Return `sample_counts` capped at `max_ratio` times their median, which bounds the effect of a false count."""
        capped: Array = np.minimum(self.sample_counts, max_ratio * compute_median(self.sample_counts))
        return capped

    def get_changes(self, name: str) -> Array:
        """Return each client's change of the tensor `name` as floats, [client, value]."""
        return np.stack([dequantise_tensor(update.changes[name]) for update in self.updates])

    def get_attacker_count(self, most: int) -> int:
        """Return how many attackers to assume: `defence.attackers`, but at most `most`, which is also the default."""
        configured = self.job.defence.attackers
        return max(0, most if configured is None else min(configured, most))

    # The names that users' defences were first written against. They are public and must stay.
    round = property(lambda self: self.round_number)
    seats = property(lambda self: self.client_indices)
    memory = property(lambda self: self.defence_state)
    squares = squared_norms
    samples = sample_counts
    changes = get_changes
    attackers = get_attacker_count


@dataclass(frozen=True, init=False)
class Ruling:
    """A defence's result. Each field that is omitted has its FedAvg value."""

    rejected: Mapping[int, str]
    """The rejection reason for each position to exclude: any text, or from a built-in defence a `Reason`."""
    flags: Array | None
    """[parameter, client]: which parameters were anomalous, for the report."""
    weights: Array | None
    """[client]: the weights in the average, instead of those that `federation.weighting` gives."""
    clips: Array | None
    """[tensor, client]: a factor for each change, for `Layout.parameters` or for all of `Layout.averaged`."""
    changes: Mapping[str, Array]
    """By tensor name, a flat array of floats to use instead of the weighted mean."""
    defence_state: DefenceState
    """The entries of the defence state to replace. `memory` is another public name for it."""

    def __init__(
        self,
        rejected: Mapping[int, str] | None = None,
        flags: Array | None = None,
        weights: Array | None = None,
        clips: Array | None = None,
        changes: Mapping[str, Array] | None = None,
        defence_state: DefenceState | None = None,
        *,
        memory: DefenceState | None = None,
    ) -> None:
        vars(self).update(
            rejected={} if rejected is None else rejected,
            flags=flags,
            weights=weights,
            clips=clips,
            changes=changes or {},
            defence_state=(defence_state if memory is None else memory) or {},
        )

    memory = property(lambda self: self.defence_state)


DefenceFunction = Callable[[Candidates], Ruling]
