"""The consortium's organisations and their revocation lists, refreshed from the ledger."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from fedloom.ledger.channel_config import Organisation, read_organisations
from fedloom.ledger.client import Client
from fedloom.ledger.errors import LedgerError
from fedloom.ledger.profile import LOCAL_REVOCATION_FILE, MAIN_CHANNEL

_REFRESH_SECONDS = 1
_QUERY_TIMEOUT_SECONDS = 5


class Membership(Mapping[str, Organisation]):
    """The main channel's organisations by name, refreshed in the background while used as a context manager.

    It is empty until the first successful query, and keeps its last value while the ledger is unavailable. The client's
    own organisation also has the pending revocations that are in its `identity_directory`.
    """

    def __init__(self, client: Client, identity_directory: Path | None = None) -> None:
        self._client = client
        self._revocation_file = identity_directory / LOCAL_REVOCATION_FILE if identity_directory else None
        self._local_revocation_list = b""
        self._ledger_members: dict[str, Organisation] = {}
        self._sequence = -1
        self._members: dict[str, Organisation] = {}
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        self._refresh_members()
        threading.Thread(target=self._refresh_periodically, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def __getitem__(self, name: str) -> Organisation:
        return self._members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def _refresh_periodically(self) -> None:
        while not self._closed.wait(_REFRESH_SECONDS):
            self._refresh_members()

    def _refresh_members(self) -> None:
        self._load_local_revocations()
        with suppress(LedgerError):
            config = self._client.get_channel_config(MAIN_CHANNEL, _QUERY_TIMEOUT_SECONDS)
            if config.sequence > self._sequence:  # A peer that is behind must not undo a revocation.
                self._sequence, self._ledger_members = config.sequence, read_organisations(config)
                self._merge_members()

    def _load_local_revocations(self) -> None:
        with suppress(OSError):
            if self._revocation_file and (pem := self._revocation_file.read_bytes()) != self._local_revocation_list:
                self._local_revocation_list = pem
                self._merge_members()

    def _merge_members(self) -> None:
        members, name = dict(self._ledger_members), self._client.profile.connection.organisation
        if self._local_revocation_list and name in members:
            revocation_lists = (*members[name].revocation_lists, self._local_revocation_list)
            members[name] = replace(members[name], revocation_lists=revocation_lists)
        self._members = members
