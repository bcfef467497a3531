"""The layout of a local network (three organisations on one machine), as recorded in `network.json`."""

import json
import secrets
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from fedloom.common.errors import UserError
from fedloom.common.files import write_atomically
from fedloom.network.organisation_layout import OrganisationDirectory
from fedloom.network.ports import HOST
from fedloom.network.sites import PORTS_PER_SITE, Server, ServerRole, Site

if TYPE_CHECKING:
    from fedloom.ledger.profile import Role

LedgerKind = Literal["fabric", "embedded"]

NETWORK_MANIFEST = "network.json"

# No organisation runs a majority of the orderers, so Raft tolerates the loss of any one organisation.
_ORDERER_COUNTS = {"Org1": 2, "Org2": 2, "Org3": 1}


@dataclass(frozen=True)
class Network:
    """A local network's directory, ledger kind and addresses. The network need not be running."""

    directory: Path
    kind: LedgerKind
    id: str
    sites: tuple[Site, ...]
    established: bool
    """Whether a start has ever succeeded. Until then, the content of `directory` can be discarded."""

    @classmethod
    def from_ports(cls, directory: Path, kind: LedgerKind, ports: range) -> Self:
        """Lay out a new network on `ports`, with a random id. Nothing is written."""
        sites = tuple(
            Site(name, HOST, port, 2, orderer_count) if kind == "fabric" else Site(name, HOST, port, 1, 0)
            for (name, orderer_count), port in zip(_ORDERER_COUNTS.items(), ports[::PORTS_PER_SITE], strict=False)
        )
        return cls(directory, kind, secrets.token_hex(16), sites, established=False)

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the manifest in `directory`."""
        directory = directory.resolve()
        try:
            manifest = json.loads((directory / NETWORK_MANIFEST).read_bytes())
            sites = tuple(map(Site.from_json, manifest["sites"]))
            return cls(directory, manifest["kind"], manifest["id"], sites, manifest["established"])
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(
                f"There is no network in {directory}. Check the path, or create one with `fedloom network up`."
            ) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{directory / NETWORK_MANIFEST} does not describe a Fedloom network ({error}). "
                "Restore it from a backup, or use another directory."
            ) from error

    def write_manifest(self) -> None:
        """Write the manifest. It omits `directory`, so a stopped network can be moved."""
        sites = [site.to_json() for site in self.sites]
        manifest = {"kind": self.kind, "id": self.id, "sites": sites, "established": self.established}
        write_atomically(self.directory / NETWORK_MANIFEST, json.dumps(manifest, indent=2))

    @property
    def organisations(self) -> tuple[str, ...]:
        """The organisations' names."""
        return tuple(site.name for site in self.sites)

    @property
    def organisation_directories(self) -> list[OrganisationDirectory]:
        """The organisations' directories, in the order of `organisations`."""
        return [OrganisationDirectory(self.directory / site.name, site, is_local=True) for site in self.sites]

    @property
    def ports(self) -> list[int]:
        """The ports of all peers and orderers."""
        return [server.port for site in self.sites for server in site.servers]

    @property
    def up_command(self) -> str:
        """The shell command that starts the network."""
        option = "--embedded " if self.kind == "embedded" else ""
        return f"fedloom network up {option}{shlex.quote(str(self.directory))}"

    def get_organisation_directory(self, organisation: str) -> OrganisationDirectory:
        """Return the directory of `organisation`, or raise `UserError` if it is not a member."""
        if organisation not in self.organisations:
            raise UserError(f"The network has no organisation {organisation!r}. Use {', '.join(self.organisations)}.")
        return self.organisation_directories[self.organisations.index(organisation)]

    def get_servers(self, role: ServerRole, organisation: str | None = None) -> list[Server]:
        """Return the servers with `role` of `organisation`, or of all organisations."""
        return [server for site in self.sites if organisation in (None, site.name) for server in site.get_servers(role)]

    def get_peer_addresses(self, organisation: str) -> tuple[str, ...]:
        """Return the addresses at which the identities of `organisation` connect to the ledger."""
        return tuple(peer.address for peer in self.get_servers("peer", organisation))

    def get_gateway_url(self, organisation: str) -> str:
        """Return the URL of the REST API and the dashboard of `organisation`."""
        return f"http://{HOST}:{self.get_organisation_directory(organisation).site.gateway_port}"

    def get_store_directory(self, organisation: str) -> Path:
        """Return the directory of the blob store of `organisation`."""
        return self.get_organisation_directory(organisation).path / "store"

    def identity(self, organisation: str, role: "Role", name: str) -> Path:
        """Return the identity directory of the user `name`, for `Profile.load`. The first call issues the identity."""
        from fedloom.network.users import get_or_create_identity

        return get_or_create_identity(self.get_organisation_directory(organisation), role, name)
