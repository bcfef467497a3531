"""The addresses of an organisation's servers: one host, and a range of consecutive ports."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from fedloom.ledger.store.wire import STORE_PORT_OFFSET
from fedloom.network.ports import HOST

ServerRole = Literal["peer", "orderer", "chaincode"]

PORTS_PER_SITE = 10
_PORT_OFFSETS: dict[ServerRole, int] = {"peer": 0, "orderer": 3, "chaincode": 7}
_ORDERER_ADMIN_OFFSET = 2
"""Relative to the orderer's own port. The other offsets are relative to `Site.port`."""
_GATEWAY_OFFSET = 9
_CHAINCODE_SLOT_COUNT = 2
"""Two, so that a new chaincode version can run beside the old one."""


@dataclass(frozen=True)
class Server:
    """One peer, orderer or chaincode server."""

    organisation: str
    role: ServerRole
    name: str
    host: str
    port: int

    @property
    def path(self) -> str:
        """The server's directory relative to a local network's, which is also its process name there."""
        return f"{self.organisation}/{self.name}"

    @property
    def address(self) -> str:
        """The server's `host:port`."""
        return f"{self.host}:{self.port}"

    @property
    def admin_address(self) -> str:
        """The loopback address of an orderer's admin API."""
        return f"{HOST}:{self.port + _ORDERER_ADMIN_OFFSET}"


@dataclass(frozen=True)
class Site:
    """An organisation's name, host and port range, from which all its servers' addresses follow."""

    name: str
    host: str
    port: int
    """The first of `PORTS_PER_SITE` consecutive ports."""
    peer_count: int = 2
    orderer_count: int = 1

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Build a site from its object in `network.json` or `organisation.json`."""
        return cls(values["name"], values["host"], values["port"], values["peers"], values["orderers"])

    def to_json(self) -> dict[str, Any]:
        """Return the site's object for `network.json` or `organisation.json`."""
        address = {"name": self.name, "host": self.host, "port": self.port}
        return {**address, "peers": self.peer_count, "orderers": self.orderer_count}

    def get_servers(self, role: ServerRole) -> list[Server]:
        """Return the servers with `role`. Chaincode servers listen on loopback only."""
        count = {"peer": self.peer_count, "orderer": self.orderer_count, "chaincode": _CHAINCODE_SLOT_COUNT}[role]
        host = HOST if role == "chaincode" else self.host
        first_port = self.port + _PORT_OFFSETS[role]
        return [Server(self.name, role, f"{role}{index}", host, first_port + index) for index in range(count)]

    @property
    def servers(self) -> list[Server]:
        """The peers and orderers."""
        return [*self.get_servers("peer"), *self.get_servers("orderer")]

    @property
    def public_ports(self) -> range:
        """The ports that other organisations connect to: those of the peers, the store and the orderers."""
        return range(self.port, self.port + _PORT_OFFSETS["orderer"] + self.orderer_count)

    @property
    def ports(self) -> range:
        """All ports that are reserved for the site."""
        return range(self.port, self.port + PORTS_PER_SITE)

    @property
    def store_port(self) -> int:
        """The port of the aggregator's blob store."""
        return self.port + STORE_PORT_OFFSET

    @property
    def gateway_port(self) -> int:
        """The default port of the REST API and the dashboard."""
        return self.port + _GATEWAY_OFFSET

    @property
    def interface(self) -> str:
        """The address that peers, orderers and the store bind. Behind NAT, `host` is not an address of this machine."""
        return HOST if self.host in (HOST, "localhost") else "0.0.0.0"
