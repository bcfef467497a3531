"""What the round function needs from a round's updates, whether they are plaintext, streamed, shared or encrypted."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedloom.aggregation.participation import Participation
from fedloom.aggregation.state import AggregationReport
from fedloom.job import BaseJob
from fedloom.tensors.exact_math import sum_in_order
from fedloom.tensors.update import Update
from fedloom.tensors.weighted_sum import ChangeBlocks
from fedloom.tensors.weights import Array, Layout, Weights


@dataclass(frozen=True)
class AggregationPlan:
    """Which of a round's updates are averaged, and with what weights."""

    report: AggregationReport
    accepted_positions: list[int] = field(default_factory=list)
    """Indices into `RoundUpdates.client_indices`."""
    weights: Array = field(default_factory=lambda: np.zeros(0))
    """[accepted client]"""
    clips: Array = field(default_factory=lambda: np.zeros((0, 0)))
    """[tensor, accepted client], for the `averaged` tensors of `RoundUpdates.layout`."""
    changes: Mapping[str, Array] = field(default_factory=dict)
    """By tensor name, a change that the defence computed to replace the weighted mean."""

    @cached_property
    def total_weight(self) -> float:
        """The sum of `weights`."""
        return float(sum_in_order(self.weights, axis=0))


class RoundUpdates(ABC):
    """One round's permitted updates, as a source of Gram matrices and weighted sums.

    `updates` are in the order of `client_indices`, which is ascending. They always have their sample counts and integer
    buffers; their values are present only in plaintext. `layout` describes the tensors that are measured, which may be
    groups of the model's tensors. `participation` is None only for updates that belong to no organisations.
    """

    precomputed_plan: AggregationPlan | None = None
    """The result of `plan_round`, if the source already needed it. `compute_round` then skips the defence."""

    def __init__(
        self, layout: Layout, updates: Mapping[int, Update], participation: Participation | None = None
    ) -> None:
        self.layout, self.client_indices, self.participation = layout, sorted(updates), participation
        self.updates = [updates[client_index] for client_index in self.client_indices]

    @abstractmethod
    def compute_gram_matrices(self) -> Array:
        """Return the inner products of the clients' changes, [tensor, client, client], for `layout.averaged`."""

    @abstractmethod
    def compute_mean_changes(self, plan: AggregationPlan) -> dict[str, ChangeBlocks]:
        """Return Σ weight × clip × change / Σ weight for each averaged tensor of the model.

        It is called at most once, and only if `plan` accepts an update.
        """

    def compute_squared_norms(self) -> Array:
        """Return the squared norms of the clients' changes, [tensor, client], for `layout.averaged`."""
        return np.diagonal(self.compute_gram_matrices(), axis1=1, axis2=2)

    def get_parameters(self, model: Weights) -> Weights:
        """Return the parameters of `model` as `layout.parameters` names and groups them."""
        return model

    def get_shapes(self, model: Weights) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the parameters whose values a defence may read."""
        return {}

    def constrain_plan(self, plan: AggregationPlan) -> AggregationPlan:
        """Return `plan` restricted to what this source may sum, with its report in terms of the model's tensors."""
        return plan


def get_client_weight(job: BaseJob, update: Update) -> int:
    """Return the weight that `federation.weighting` gives `update`, unless the defence sets another."""
    return min(update.sample_count, job.federation.max_samples) if job.federation.weighting == "samples" else 1
