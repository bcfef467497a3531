"""Discovery of the other organisations' stores, including those that join later."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from fedloom.ledger.channel_config import Organisation
from fedloom.ledger.profile import Profile
from fedloom.ledger.store.client import StoreClient
from fedloom.ledger.store.wire import STORE_PORT_OFFSET


def get_store_address(organisation: Organisation) -> str:
    """Return the default `host:port` of the organisation's store, derived from its first anchor peer."""
    host, port = organisation.peers[0]
    return f"{host}:{port + STORE_PORT_OFFSET}"


class RemoteStores(Mapping[str, StoreClient]):
    """Clients of the stores of the other `members`, by organisation. `addresses`, unless empty, replaces the defaults.

    An entry is never removed, so that a running fetch does not fail when its organisation leaves the consortium.
    """

    def __init__(self, profile: Profile, members: Mapping[str, Organisation], addresses: Mapping[str, str]) -> None:
        self._profile, self._members, self._addresses = profile, members, addresses
        self._get_cached_client = cache(self._create_client)
        self._stores: dict[str, StoreClient] = {}
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> StoreClient:
        return self._refresh_stores()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._refresh_stores())

    def __len__(self) -> int:
        return len(self._refresh_stores())

    def _refresh_stores(self) -> dict[str, StoreClient]:
        with self._lock:  # A round's fetches start concurrently, and must share one connection per store.
            self._stores = self._stores | {
                name: self._get_cached_client(name, address, organisation.tls_root)
                for name, organisation in self._members.items()
                if name != self._profile.connection.organisation and (address := self._get_address(organisation))
            }
            return self._stores

    def _get_address(self, organisation: Organisation) -> str | None:
        if self._addresses or not organisation.peers:
            return self._addresses.get(organisation.name)
        return get_store_address(organisation)

    def _create_client(self, name: str, address: str, root: bytes) -> StoreClient:
        connection = self._profile.connection.model_copy(update={"tls_roots": {name: root.decode()}})
        return StoreClient(replace(self._profile, connection=connection), name, address)
