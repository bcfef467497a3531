"""Verifying and combining the three organisations' reveals. It needs no key, so an audit repeats it."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedloom.aggregation.interface import AggregationPlan
from fedloom.aggregation.participation import Participation
from fedloom.aggregation.round_function import plan_round
from fedloom.aggregation.secure.backend import SecureUpdates
from fedloom.aggregation.secure.grouping import TensorGrouping
from fedloom.aggregation.secure.keys import RING
from fedloom.aggregation.secure.sum_weights import MixingPolicy
from fedloom.aggregation.state import ServerState
from fedloom.common.reasons import Reason, ReasonCode
from fedloom.job import BaseJob
from fedloom.metrics.rejection_reasons import UNREADABLE_SHARE_REASON
from fedloom.tensors.update import Update
from fedloom.tensors.weights import Array

REVEAL_STEPS = ("coins", "projections", "grams", "sum")
"""The steps in order, as the ledger names them. It stores the random seeds ("coins"), and the other files' digests."""
SEED_BYTES = 16
PROJECTION_COUNT = 40
PROJECTION_BOUND = 2**28
"""An update whose squared norm is 2^63 or more passes each projection with a probability of at most 1/2.

If one value exceeds twice the bound, the projection cannot pass both with and without that value. If none does, nothing
overflows, the projection's standard deviation is at least 8 times the bound, and by Berry-Esseen it passes with a
probability below 0.39. Below that norm no inner product overflows, nor any sum of 128 updates with weights below 1,024.
"""
TOO_LARGE_REASON = Reason(ReasonCode.TOO_LARGE)

_DIGEST_BYTES = 32


class DisputeError(ValueError):
    """The reveals contradict each other, so some organisation is faulty or dishonest."""


class RevealedRound:
    """What can be derived from one round's reveals. Each member needs one more of `REVEAL_STEPS` from all three.

    Any of them raises DisputeError if the reveals that it reads are inconsistent.
    """

    def __init__(
        self,
        job: BaseJob,
        state: ServerState,
        grouping: TensorGrouping,
        organisations: Sequence[str],
        participation: Participation,
        metadata: Mapping[int, Update],
        disputed_indices: Collection[int],
        read_reveal: Callable[[str, str], bytes],
    ) -> None:
        """Describe the round after `state`. `organisations` are the three names in the job's order.

        `metadata` has the updates that all three permitted, and `disputed_indices` those that only a quorum did.
        `read_reveal(step, organisation)` returns what that organisation revealed.
        """
        self._job, self._state, self._grouping, self._organisations = job, state, grouping, organisations
        self._metadata, self._disputed_indices, self._read_reveal = metadata, disputed_indices, read_reveal
        owners = {client_index: organisations.index(name) for client_index, name in participation.sampled.items()}
        self._participation = participation
        self._policy = MixingPolicy(job.privacy.min_mix, owners)
        self.client_indices = sorted(metadata)

    @cached_property
    def projection_seed(self) -> bytes:
        """The seed of the random projections."""
        seeds = self._read_step("coins", 2 * SEED_BYTES)
        self._check_replicas("coins", [pair[:SEED_BYTES] for pair in seeds], [pair[SEED_BYTES:] for pair in seeds])
        return hashlib.sha256(b"".join(seeds)).digest()

    @cached_property
    def bounded_indices(self) -> list[int]:
        """The clients whose projections are all within `PROJECTION_BOUND`."""
        _ = self.projection_seed  # verifies the previous step
        share_bytes = PROJECTION_COUNT * len(self.client_indices) * RING.itemsize
        files = self._read_step("projections", 2 * share_bytes)
        first_shares = [content[:share_bytes] for content in files]
        self._check_replicas("projections", first_shares, [content[share_bytes:] for content in files])
        projections = _add_shares(first_shares).reshape(PROJECTION_COUNT, len(self.client_indices))
        in_bounds = np.asarray(((projections >= -PROJECTION_BOUND) & (projections <= PROJECTION_BOUND)).all(axis=0))
        return [client_index for client_index, passed in zip(self.client_indices, in_bounds, strict=True) if passed]

    @cached_property
    def sum_weights(self) -> Array:
        """The integer weights of the sum to reveal, [group, client], for `bounded_indices`."""
        return self._build_updates(lambda _: self._read_sum()).compute_sum_weights(self._plan)[0]

    def read_updates(self) -> SecureUpdates:
        """Return the input of `compute_round`. The sum is verified even if the round will accept no update."""
        total = self._read_sum()
        updates = self._build_updates(lambda _: total)
        updates.precomputed_plan = self._plan
        return updates

    @cached_property
    def _plan(self) -> AggregationPlan:
        return plan_round(self._job, self._state, self._build_updates(lambda _: self._read_sum()))

    def _build_updates(self, reveal_sum: Callable[[Array], Array]) -> SecureUpdates:
        too_large = set(self.client_indices).difference(self.bounded_indices)
        excluded = dict.fromkeys(too_large, TOO_LARGE_REASON)
        excluded |= dict.fromkeys(self._disputed_indices, UNREADABLE_SHARE_REASON)
        # Only its own node can make an update too large, so it counts as not submitted.
        participation = replace(
            self._participation,
            submitted=self._participation.submitted - too_large,
            has_disputes=bool(self._disputed_indices),
        )
        metadata = {index: self._metadata[index] for index in self.bounded_indices}
        return SecureUpdates(
            self._grouping, self._policy, metadata, self._integer_products, reveal_sum, excluded, participation
        )

    @cached_property
    def _integer_products(self) -> Array:
        """[group, client, client]. They have no replicas, so only symmetry and Cauchy-Schwarz can be checked."""
        shape = len(self._grouping.spans), len(self.bounded_indices), len(self.bounded_indices)
        products = _add_shares(self._read_step("grams", int(np.prod(shape)) * RING.itemsize)).reshape(shape)
        norms = np.sqrt(np.maximum(np.diagonal(products, axis1=1, axis2=2), 0))
        is_possible = np.abs(products.astype(np.float64)) <= norms[:, :, None] * norms[:, None, :] * (1 + 1e-9)
        if not (is_possible.all() and (products == products.transpose(0, 2, 1)).all()):
            raise DisputeError("the shares of the Gram matrices add up to matrices that no updates can have")
        return products

    def _read_sum(self) -> Array:
        size = self._grouping.size * RING.itemsize
        files = self._read_step("sum", size + _DIGEST_BYTES)
        shares = [memoryview(content)[:size] for content in files]
        digests = [hashlib.sha256(share).digest() for share in shares]
        self._check_replicas("sum", digests, [content[size:] for content in files])
        return _add_shares(shares)

    def _read_step(self, step: str, size: int) -> list[bytes]:
        files = [self._read_reveal(step, organisation) for organisation in self._organisations]
        for organisation, content in zip(self._organisations, files, strict=True):
            if len(content) != size:
                raise DisputeError(f"{organisation} revealed {len(content):,} bytes as its {step}, not {size:,}")
        return files

    def _check_replicas(self, step: str, first_shares: Sequence[bytes], second_shares: Sequence[bytes]) -> None:
        """Check that each organisation's first share equals the second share of the organisation before it."""
        for index, name in enumerate(self._organisations):
            if first_shares[index] != second_shares[index - 1]:
                raise DisputeError(f"{self._organisations[index - 1]} and {name} differ on the {step} of their share")


def _add_shares(shares: Sequence[bytes | memoryview]) -> Array:
    first, second, third = (np.frombuffer(share, RING) for share in shares)
    total: Array = (first + second + third).view("<i8")
    return total
