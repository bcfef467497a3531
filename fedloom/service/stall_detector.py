"""Detecting that a job makes no progress, and describing what blocks it."""

import time

from fedloom.ledger.contract import Contract
from fedloom.ledger.records import JobStatus
from fedloom.protocol.status_messages import describe_blocked_step


class StallDetector:
    """Tracks how long one job's status has been unchanged."""

    def __init__(self, contract: Contract) -> None:
        self._contract = contract
        self._status: JobStatus | None = None
        self._timer_started_at = 0.0
        self._last_message = ""

    def describe_stall(self, status: JobStatus, stall_seconds: float) -> str:
        """Return a message that names what the job waits for, once `status` has been unchanged for `stall_seconds`.

        Return "" before that, and in place of a message that would repeat the previous one.
        """
        if status != self._status:
            self._status, self._timer_started_at, self._last_message = status, time.monotonic(), ""
        if time.monotonic() - self._timer_started_at < stall_seconds:
            return ""
        self._timer_started_at = time.monotonic()
        previous_message, self._last_message = self._last_message, describe_blocked_step(self._contract, status)
        return "" if self._last_message == previous_message else self._last_message
