"""The timeout after which an organisation votes to end a phase without the missing participants."""

import time
from collections.abc import Hashable

from fedloom_aggregator.blob_fetcher import GRACE_SECONDS, BlobFetcher

POLL_SECONDS = 1.0
"""The interval between timeout checks, and between probes of the pending organisations' stores."""


class PhaseTimer:
    """Measures how long the current phase has lasted.

    The local clock decides only when this organisation votes. The order of transactions on the ledger decides which
    submissions and ballots count.
    """

    def __init__(self, timeout_seconds: float, blob_fetcher: BlobFetcher) -> None:
        self._timeout_seconds = timeout_seconds
        self._blob_fetcher = blob_fetcher
        self._phase: Hashable = None
        self._started_at = self._probed_at = 0.0
        self._failing_since: dict[str, float] = {}
        """By organisation, the start of the poll interval before its first failed probe in a row. Time in which this
        aggregator was too busy to probe is not evidence against a store."""

    def check_timeout(self, phase: Hashable, pending_organisations: set[str]) -> bool:
        """Return True once `phase` has lasted `timeout_seconds`, or every pending organisation is unreachable.

        The timer restarts when `phase` differs from the previous call's. A node can submit only through its own
        organisation's store, so waiting for it is useless while that store is unreachable.
        """
        now, unreachable = time.monotonic(), self._blob_fetcher.unreachable
        if phase != self._phase:
            self._reset_timer(phase, now)
        if now - self._started_at >= self._timeout_seconds:
            return True
        if now - self._probed_at < POLL_SECONDS and not pending_organisations <= unreachable:
            return False
        for organisation in pending_organisations:
            if self._blob_fetcher.is_reachable(organisation):
                self._failing_since.pop(organisation, None)
            elif now - self._failing_since.setdefault(organisation, now - POLL_SECONDS) >= GRACE_SECONDS:
                unreachable.add(organisation)
        self._probed_at = time.monotonic()
        return pending_organisations <= unreachable

    def _reset_timer(self, phase: Hashable, now: float) -> None:
        self._phase = phase
        self._started_at = self._probed_at = now
        self._failing_since = {}
