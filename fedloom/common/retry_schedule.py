"""Exponential backoff for many items at once, where a blocking retry of one would delay the others."""

import heapq
import time
from collections.abc import Hashable
from typing import Generic, TypeVar

ItemT = TypeVar("ItemT", bound=Hashable)

_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.2, 30.0


class RetrySchedule(Generic[ItemT]):
    """A set of failed items, each with the time of its next attempt."""

    def __init__(self) -> None:
        self._attempts: dict[ItemT, tuple[float, float]] = {}
        """Each item's monotonic due time, and the backoff that led to it."""

    def record_failure(self, item: ItemT) -> None:
        """Record a failure of `item`, which doubles its backoff."""
        _, previous_backoff = self._attempts.get(item, (0, _INITIAL_BACKOFF_SECONDS / 2))
        backoff_seconds = min(2 * previous_backoff, _MAX_BACKOFF_SECONDS)
        self._attempts[item] = time.monotonic() + backoff_seconds, backoff_seconds

    def discard_item(self, item: ItemT) -> None:
        """Remove `item` if it is present."""
        self._attempts.pop(item, None)

    def list_due_items(self, max_count: int) -> list[ItemT]:
        """Return up to `max_count` due items. Those with the fewest failures are first, and then the longest due."""
        now = time.monotonic()
        due_items = (item for item, (due_at, _) in self._attempts.items() if due_at <= now)
        return heapq.nsmallest(max_count, due_items, key=lambda item: self._attempts[item][::-1])
