"""Deciding which ledger events justify a status query."""

import math
import threading
from collections import Counter

from fedloom.ledger.records import JobStatus


class EventFilter:
    """Counts one job's events, and wakes the job's thread once they can have ended the current phase.

    Every wake-up costs a status query, so a thread that needs ten submissions sleeps through the first nine.
    """

    def __init__(self) -> None:
        self._event_counts = Counter[tuple[str, int]]()
        self._condition = threading.Condition()

    def clear_events(self) -> None:
        """Reset the counts. Call this before a status query, so that every event missing from its answer is counted."""
        with self._condition:
            self._event_counts.clear()

    def record_event(self, event_name: str, round_number: int) -> None:
        """Count one event. `event_name` is the name of the chaincode function that emitted it."""
        with self._condition:
            self._event_counts[event_name, round_number] += 1
            self._condition.notify()

    def wait_for_progress(self, timeout_seconds: float, status: JobStatus | None) -> bool:
        """Block until the recorded events can have advanced the job beyond `status`. Return False on timeout."""

        def has_enough_events() -> bool:
            return any(
                count >= _count_required_events(status, event_name, round_number)
                for (event_name, round_number), count in self._event_counts.items()
            )

        with self._condition:
            return self._condition.wait_for(has_enough_events, timeout_seconds)


def _count_required_events(status: JobStatus | None, event_name: str, round_number: int) -> float:
    """Return the minimum number of such events that can end a phase of the open round; infinity if none can."""
    open_round = status.round_record if status else None
    if not status or not open_round or round_number > open_round.round_number:
        return 1
    missing_counts = {
        "Submit": len(set(open_round.awaited) - set(open_round.submitted)),
        "Permit": status.job.quorum - len(open_round.ballots),
        "Attest": status.job.quorum - len(open_round.attestations),
    }
    if event_name not in missing_counts:
        return 1
    return missing_counts[event_name] if round_number == open_round.round_number else math.inf
