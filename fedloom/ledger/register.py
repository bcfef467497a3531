"""An organisation's append-only registers on the ledger, which restoring a backup of its files does not roll back."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from fedloom.ledger.client import Client
from fedloom.ledger.errors import LedgerError, Refused
from fedloom.ledger.profile import MAIN_CHANNEL

TIMEOUT_SECONDS = 10
_BATCH_SIZE = 50


class RegisterUnsupportedError(LedgerError):
    """The chaincode in force predates registers."""


class LedgerRegister:
    """The register `name` of the organisation whose admin identity `client` has: a map from ids to strings."""

    def __init__(self, client: Client, name: str) -> None:
        self._client, self._name = client, name

    def append_entries(self, entries: Mapping[str, str]) -> None:
        """Commit `entries`. An id that is in the register already keeps its value."""
        items = [{"id": entry_id, "value": value} for entry_id, value in entries.items()]
        for start in range(0, len(items), _BATCH_SIZE):
            self._submit_batch(items[start : start + _BATCH_SIZE])

    def wait_until_current(self) -> None:
        """Commit an empty transaction, so that the client's later reads of the main channel cover every earlier block.

        A query alone proves nothing: a peer that was restored from a backup, or has lost its orderers, answers too.
        """
        self._submit_batch([])

    def read_entries(self) -> dict[str, str]:
        """Return all entries."""
        entries: dict[str, str] = {}
        cursor = ""
        while True:
            arguments = json.dumps({"register": self._name, "bookmark": cursor})
            with _translate_unknown_function():
                page = json.loads(self._client.evaluate(MAIN_CHANNEL, "Entries", arguments, timeout=TIMEOUT_SECONDS))
            entries |= page["entries"]
            if not (cursor := page["bookmark"]):
                return entries

    def _submit_batch(self, items: list[dict[str, str]]) -> None:
        arguments = json.dumps({"register": self._name, "entries": items})
        with _translate_unknown_function():
            self._client.submit(MAIN_CHANNEL, "Append", arguments, timeout=TIMEOUT_SECONDS)


@contextmanager
def _translate_unknown_function() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        if refusal.reason.startswith("there is no function"):
            raise RegisterUnsupportedError("The chaincode in force has no registers. Upgrade it.") from refusal
        raise
