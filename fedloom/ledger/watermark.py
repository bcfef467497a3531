"""Commits, and the watermark that makes a client read at or after them."""

import threading
from dataclasses import dataclass


@dataclass(frozen=True)
class Commit:
    """The position of a write on the ledger: it is in block `block_number` of `channel`, or in an earlier one.

    `transaction_id` and `result` (the chaincode's response) are empty where only the block is known.
    """

    channel: str
    block_number: int
    transaction_id: str = ""
    result: bytes = b""


class Watermark:
    """The highest known commit of each channel. A client queries only peers that have reached its watermark.

    It is thread-safe. Clients that share one, in any organisations of one network, read each other's writes.
    """

    def __init__(self) -> None:
        self._commits: dict[str, Commit] = {}
        self._lock = threading.Lock()

    def advance_to(self, commit: Commit) -> None:
        """Raise the watermark of `commit.channel` to `commit`. It never decreases."""
        with self._lock:
            current = self._commits.get(commit.channel)
            if current is None or commit.block_number > current.block_number:
                self._commits[commit.channel] = commit

    def get_commit(self, channel: str) -> Commit | None:
        """Return the highest known commit of `channel`, or None if there is none yet."""
        return self._commits.get(channel)
