"""Waiting for a hosted job to reach a state on the ledger."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from fedloom.common.errors import JobError
from fedloom.experiments.progress import ProgressListener
from fedloom.ledger.contract import Contract
from fedloom.ledger.errors import Unavailable
from fedloom.ledger.profile import MAIN_CHANNEL
from fedloom.ledger.store.client import StoreError
from fedloom.ledger.subscription import JobEvent, Subscription
from fedloom.protocol.status_messages import describe_blocked_step

T = TypeVar("T")

_POLL_SECONDS = 0.5
_STALL_SECONDS = 20
_OUTAGE_SECONDS = 30
_IGNORED_EVENTS = ("Submit", "Permit")
"""Events that show progress, but change nothing that a caller waits for."""


class LedgerWaiter:
    """Polls a condition on one job, and tells `progress` what the job waits for when it stalls.

    `check_services` is called before every poll, and raises if a hosted service has failed.
    """

    def __init__(self, contract: Contract, check_services: Callable[[], None], progress: ProgressListener) -> None:
        self._contract = contract
        self._check_services = check_services
        self._progress = progress
        self._wake_up = threading.Event()
        self._last_event_at = time.monotonic()
        self._last_message = ""

    def subscribe_to_events(self) -> Subscription:
        """Return a context manager within which the job's events trigger a poll at once."""
        return Subscription(self._contract.client, [MAIN_CHANNEL], self._handle_event)

    def wait_until(self, poll: Callable[[], T | None]) -> T:
        """Call `poll` after each event, and at least every `_POLL_SECONDS`, until it returns a value other than None.

        Raise JobError if the ledger or a store has been failing for `_OUTAGE_SECONDS`.
        """
        succeeded_at = time.monotonic()
        while True:
            self._wake_up.clear()
            self._check_services()
            try:
                if (result := poll()) is not None:
                    return result
                self._report_stall()
                succeeded_at = time.monotonic()
            except (Unavailable, StoreError) as error:
                if time.monotonic() - succeeded_at > _OUTAGE_SECONDS:
                    raise JobError(f"{error} Nothing is lost: the same command resumes the job.") from error
            self._wake_up.wait(_POLL_SECONDS)

    def _handle_event(self, event: JobEvent) -> None:
        if event.job_name == self._contract.job_name:
            self._last_event_at = time.monotonic()
            if event.name not in _IGNORED_EVENTS:
                self._wake_up.set()

    def _report_stall(self) -> None:
        if time.monotonic() - self._last_event_at > _STALL_SECONDS:
            self._last_event_at = time.monotonic()
            message = describe_blocked_step(self._contract, self._contract.get_status())
            if message != self._last_message:
                self._progress.on_message(message)
                self._last_message = message
