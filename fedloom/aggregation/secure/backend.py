"""A secret-shared round's updates, of which only the Gram matrices and one weighted sum are ever revealed."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from fedloom.aggregation.interface import AggregationPlan, RoundUpdates
from fedloom.aggregation.participation import Participation
from fedloom.aggregation.secure.grouping import TensorGrouping
from fedloom.aggregation.secure.sum_weights import MixingPolicy
from fedloom.metrics.rejection_reasons import TOO_FEW_NODES_REASON
from fedloom.tensors.exact_math import sum_in_order
from fedloom.tensors.update import Update
from fedloom.tensors.weighted_sum import ChangeBlocks, iterate_scaled
from fedloom.tensors.weights import Array, Weights, flatten_tensor


class SecureUpdates(RoundUpdates):
    """Updates that are known only by their metadata and by revealed sums of their integers. Tensors are grouped."""

    def __init__(
        self,
        grouping: TensorGrouping,
        policy: MixingPolicy,
        metadata: Mapping[int, Update],
        integer_products: Array,
        reveal_sum: Callable[[Array], Array],
        excluded: Mapping[int, str],
        participation: Participation | None,
    ) -> None:
        """Take what the organisations reveal about the updates in `metadata`, in order of client index.

        `integer_products` are the inner products of the updates' integers, [group, client, client]. `reveal_sum` maps
        integer weights, [group, client], to the weighted sum of those integers. `excluded` has the rejection reason of
        each client that was dropped before the products were revealed.
        """
        super().__init__(grouping.group_layout, metadata, participation)
        self._grouping, self._policy, self._excluded = grouping, policy, excluded
        self._integer_products, self._reveal_sum = integer_products, reveal_sum
        self._exponents = np.array(
            [[update.changes[group].exponent for update in self.updates] for group in grouping.members], np.int32
        )
        """[group, client]"""

    def compute_gram_matrices(self) -> Array:
        """Scale the revealed products by the exponents that the clients declared."""
        exponents = self._exponents[:, :, None] + self._exponents[:, None, :]
        grams: Array = np.ldexp(self._integer_products.astype(np.float64), exponents)
        return grams

    def get_parameters(self, model: Weights) -> Weights:
        """Concatenate the parameters of each group."""
        members = self._grouping.members
        return {
            group: np.concatenate([flatten_tensor(model[name]).astype(np.float32) for name in members[group]])
            for group in self.layout.parameters
        }

    def constrain_plan(self, plan: AggregationPlan) -> AggregationPlan:
        """Reject every update if their sum would mix too few nodes, and report exclusions and flags by tensor."""
        report = plan.report
        rejected = {**self._excluded, **report.rejected}
        if not self._policy.can_mix(plan.weights, report.accepted):
            rejected |= dict.fromkeys(report.accepted, TOO_FEW_NODES_REASON)
            plan = AggregationPlan(report.model_copy(update={"accepted": ()}))
        members = self._grouping.members
        group_indices = [index for index, group in enumerate(self.layout.parameters) for _ in members[group]]
        flags = {
            client_index: tuple(parameter for parameter, group in enumerate(group_indices) if group in flagged_groups)
            for client_index, flagged_groups in report.flags.items()
        }
        fields = {"rejected": dict(sorted(rejected.items())), "flags": flags}
        return replace(plan, report=plan.report.model_copy(update=fields))

    def compute_sum_weights(self, plan: AggregationPlan) -> tuple[Array, list[int]]:
        """Return the integer weights of the sum to reveal, [group, client], and each group's unit exponent."""
        weights, unit_exponents = np.zeros(self._exponents.shape, np.int64), [0] * len(self._exponents)
        if accepted := plan.accepted_positions:
            for group, clips in enumerate(plan.clips):
                weights[group, accepted], unit_exponents[group] = self._policy.quantise_weights(
                    _normalise_weights(plan) * clips, self._exponents[group, accepted], plan.report.accepted
                )
        return weights, unit_exponents

    def compute_mean_changes(self, plan: AggregationPlan) -> dict[str, ChangeBlocks]:
        """Reveal the weighted sum, and split it into the model's tensors."""
        weights, unit_exponents = self.compute_sum_weights(plan)
        total, divisor = self._reveal_sum(weights), float(sum_in_order(_normalise_weights(plan), axis=0))
        changes: dict[str, ChangeBlocks] = {}
        start = 0
        for names, unit_exponent in zip(self._grouping.members.values(), unit_exponents, strict=True):
            for name in names:
                stop = start + self._grouping.sizes[name]
                changes[name], start = iterate_scaled(total[start:stop], unit_exponent, divisor), stop
        return changes


def simulate_secure_updates(
    grouping: TensorGrouping,
    policy: MixingPolicy,
    updates: Mapping[int, Update],
    participation: Participation | None = None,
) -> SecureUpdates:
    """Return what three organisations would reveal from their shares, computed from the plaintext `updates`."""
    client_indices = sorted(updates)
    rows = np.array([grouping.flatten_update(updates[index]) for index in client_indices], np.int16)
    groups = [rows.reshape(len(updates), grouping.size)[:, span.start : span.stop] for span in grouping.spans]
    products = np.stack([np.einsum("ik,jk->ij", group, group, dtype=np.int64) for group in groups])

    def compute_sum(weights: Array) -> Array:
        return np.concatenate([np.einsum("i,ik->k", row, group) for row, group in zip(weights, groups, strict=True)])

    metadata = {index: grouping.extract_metadata(updates[index]) for index in client_indices}
    return SecureUpdates(grouping, policy, metadata, products, compute_sum, excluded={}, participation=participation)


def _normalise_weights(plan: AggregationPlan) -> Array:
    normalised: Array = plan.weights / plan.weights.max()
    return normalised
