"""Detection of clients that are rejected repeatedly. An operator decides whether the cause is an attack or the data."""

from collections.abc import Iterable, Mapping
from typing import Self

from fedloom.metrics.rejection_reasons import NO_FAULT_REASONS
from fedloom.metrics.results import RoundResult

CONSECUTIVE_REJECTION_THRESHOLD = 5


class RejectionTracker:
    """Flags each client with at least `CONSECUTIVE_REJECTION_THRESHOLD` consecutive rejections."""

    def __init__(self) -> None:
        self.flagged: dict[str, str] = {}
        """For each flagged client, a description of its latest sequence of rejections that reached the threshold."""
        self._consecutive_rejections: dict[str, tuple[int, int]] = {}
        """The first round and the length of each client's current sequence of rejections."""

    @classmethod
    def from_rounds(cls, rounds: Iterable[RoundResult]) -> Self:
        """Build a tracker that has recorded `rounds`."""
        tracker = cls()
        for round_result in rounds:
            tracker.record_round(round_result.round, round_result.accepted, round_result.rejected)
        return tracker

    def record_round(self, round_number: int, accepted: Iterable[str], rejected: Mapping[str, str]) -> list[str]:
        """Record the next final round, and return the clients that reach the threshold in it.

        Only an accepted update resets a client's count. A round that the client did not participate in, or a reason in
        `NO_FAULT_REASONS`, leaves the count unchanged.
        """
        for client in accepted:
            self._consecutive_rejections.pop(client, None)
        rejected = {client: reason for client, reason in rejected.items() if reason not in NO_FAULT_REASONS}
        for client, reason in rejected.items():
            first_round, count = self._consecutive_rejections.get(client, (round_number, 0))
            self._consecutive_rejections[client] = first_round, count + 1
            if count + 1 >= CONSECUTIVE_REJECTION_THRESHOLD:
                self.flagged[client] = (
                    f"rejected {count + 1} times in a row, in rounds {first_round} to {round_number}: {reason}"
                )
        return [
            client for client in rejected if self._consecutive_rejections[client][1] == CONSECUTIVE_REJECTION_THRESHOLD
        ]
