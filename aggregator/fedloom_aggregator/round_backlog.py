"""The queue of final rounds that the organisation may still have to attest, replicate or evaluate."""

import time

from fedloom.ledger.store.blob_store import BlobStore

_RETRY_SECONDS = 10


class RoundBacklog:
    """One job's unprocessed final rounds, newest first. It is truthy while any remains.

    A checkpoint in the store records the first unprocessed round. It only saves a restarted aggregator from
    processing every round again, so its loss is harmless.
    """

    def __init__(self, blob_store: BlobStore, job_name: str, open_round_number: int) -> None:
        self._blob_store = blob_store
        self._job_name = job_name
        self._first_unqueued_round = min(blob_store.get_checkpoint(job_name), open_round_number)
        self._queued_rounds: list[int] = []
        self._postponed_rounds: list[int] = []
        self._retry_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._queued_rounds or self._postponed_rounds)

    def get_next_round(self, open_round_number: int) -> int | None:
        """Queue the rounds before `open_round_number`, and return the newest queued round, or None if none is due."""
        if self._postponed_rounds and not self._queued_rounds and time.monotonic() > self._retry_at:
            self._queued_rounds, self._postponed_rounds = sorted(self._postponed_rounds), []
        self._queued_rounds += range(self._first_unqueued_round, open_round_number)
        self._first_unqueued_round = max(self._first_unqueued_round, open_round_number)
        return self._queued_rounds[-1] if self._queued_rounds else None

    def complete_round(self) -> None:
        """Remove the round that `get_next_round` returned. Save the checkpoint if that empties the queue."""
        self._queued_rounds.pop()
        if not self._queued_rounds:
            first_unprocessed_round = min(self._postponed_rounds, default=self._first_unqueued_round)
            self._blob_store.set_checkpoint(self._job_name, first_unprocessed_round)

    def postpone_round(self) -> None:
        """Defer the round that `get_next_round` returned, so that its unavailable blobs do not block other rounds."""
        self._postponed_rounds.append(self._queued_rounds.pop())
        self._retry_at = time.monotonic() + _RETRY_SECONDS
