"""Collecting a simulated round's updates as the workers finish them, in the form that the job's mode needs."""

from collections import deque
from collections.abc import Mapping

import psutil

from fedloom.aggregation import Participation, PlaintextUpdates, RoundUpdates, ServerState
from fedloom.aggregation.secure.backend import simulate_secure_updates
from fedloom.aggregation.secure.grouping import TensorGrouping
from fedloom.aggregation.secure.sum_weights import MixingPolicy
from fedloom.aggregation.streaming import StreamingUpdates
from fedloom.common import extras
from fedloom.common.errors import UserError
from fedloom.experiments.setup import Experiment
from fedloom.metrics.rejection_reasons import BUDGET_SPENT_REASON
from fedloom.tensors.update import Update


class UpdateCollector:
    """Takes the results of the `sampled` clients in any order. `sampled` has their organisations, by client index.

    Under plain FedAvg an update is held only until all lower client indices have arrived. Otherwise every permitted
    update is held, and the constructor raises UserError if they cannot fit in memory.
    """

    def __init__(self, experiment: Experiment, state: ServerState, sampled: Mapping[int, str]) -> None:
        job = experiment.job
        self._experiment, self._state, self._sampled = experiment, state, sampled
        self._pending_indices = deque(sorted(sampled))
        self._updates: dict[int, Update] = {}
        self.refused: dict[int, str] = {}
        """The rejection reason of each update that was not permitted."""
        can_stream = not job.defence.spec.compares_updates and job.privacy.mode == "plain"
        self._stream = StreamingUpdates(job, state) if can_stream else None
        if not can_stream:
            _check_memory(len(sampled), experiment.update_bytes)

    def add_result(self, client_index: int, update: Update, rejection_reason: str | None) -> None:
        """Record one client's update, or the reason why it was not permitted."""
        if rejection_reason:
            self.refused[client_index] = rejection_reason
        else:
            self._updates[client_index] = update
        pending = self._pending_indices
        while self._stream and pending and (pending[0] in self._updates or pending[0] in self.refused):
            if (next_index := pending.popleft()) in self._updates:
                self._stream.add_update(next_index, self._updates.pop(next_index))

    def build_round_updates(self) -> RoundUpdates:
        """Return the input of `compute_round`, once every client's result has been added."""
        privacy, layout = self._experiment.job.privacy, self._state.layout
        submitted = frozenset(index for index in self._sampled if self.refused.get(index) != BUDGET_SPENT_REASON)
        participation = Participation(self._sampled, submitted)
        if self._stream:
            self._stream.participation = participation
            return self._stream
        if privacy.secret_shared:
            organisations = enumerate(self._experiment.client_indices.values())
            policy = MixingPolicy(
                privacy.min_mix, {each: index for index, clients in organisations for each in clients}
            )
            grouping = TensorGrouping(layout, self._state.model)
            return simulate_secure_updates(grouping, policy, self._updates, participation)
        if privacy.mode == "paillier":
            extras.require_library("gmpy2", "privacy", "Paillier")
            from fedloom.experiments.paillier.masked_fld import PaillierUpdates

            return PaillierUpdates(layout, self._updates, participation)
        return PlaintextUpdates(layout, self._updates, participation)


def _check_memory(client_count: int, update_bytes: int) -> None:
    if (required := client_count * update_bytes) > (installed := psutil.virtual_memory().total):
        raise UserError(
            f"The defence needs all {client_count:,} updates of a round at once. They take {required / 1e9:,.1f} GB, "
            f"and this machine has {installed / 1e9:,.1f} GB. Lower federation.sampled_share."
        )
