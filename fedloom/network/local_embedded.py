"""A local network on the embedded ledger: its configuration and process specs.

The first organisation runs the only chaincode server, and its orderer identity signs the blocks.
"""

import sys
from pathlib import Path

from fedloom.common.files import write_atomically
from fedloom.embedded.config import ChaincodeConfig, EmbeddedConfig, OrdererConfig, OrganisationConfig
from fedloom.ledger.profile import CHAINCODE, CHANNELS
from fedloom.network import chaincode
from fedloom.network.identities import create_member_identities, issue_identity
from fedloom.network.local_layout import Network
from fedloom.network.processes import ProcessSpec

_LEDGER_PROCESS = "ledger"


def configure_network(network: Network) -> None:
    """Issue the orderer's and members' identities, and write the ledger's config. The CAs must exist."""
    chaincode_server, directories = network.get_servers("chaincode")[0], network.organisation_directories
    issue_identity(directories[0], "orderer0", ["orderer"])
    signing_roots = [(directory.path / "ca/cert.pem").read_bytes() for directory in directories]
    tls_roots = {directory.name: directory.read_text("tls-ca/cert.pem") for directory in directories}
    for directory in directories:
        create_member_identities(directory, signing_roots, tls_roots)
    network_path = Path("..")  # The network directory, relative to the ledger's working directory.
    organisation_path = network_path / chaincode_server.organisation
    config = EmbeddedConfig(
        database=Path("ledger.sqlite"),
        channels=CHANNELS,
        organisations=tuple(
            OrganisationConfig(
                name=peer.organisation,
                address=peer.address,
                signing_root=network_path / peer.organisation / "ca/cert.pem",
                tls_root=network_path / peer.organisation / "tls-ca/cert.pem",
                peer=network_path / peer.path,
            )
            for peer in network.get_servers("peer")
        ),
        orderer=OrdererConfig(
            organisation=chaincode_server.organisation,
            signing_root=organisation_path / "ca/cert.pem",
            tls_root=organisation_path / "tls-ca/cert.pem",
            identity=organisation_path / "orderer0",
        ),
        chaincode=ChaincodeConfig(
            address=chaincode_server.address,
            id=CHAINCODE,
            tls_root=organisation_path / "tls-ca/cert.pem",
            client_certificate=organisation_path / "operator/tls-cert.pem",
            client_key=organisation_path / "operator/tls-key.pem",
        ),
    )
    (network.directory / _LEDGER_PROCESS).mkdir(mode=0o700)
    write_atomically(network.directory / _LEDGER_PROCESS / "config.json", config.model_dump_json(indent=2))


def build_process_specs(network: Network, binary: Path) -> list[ProcessSpec]:
    """Return the specs of the ledger process and of the chaincode server that runs `binary`."""
    return [
        ProcessSpec(_LEDGER_PROCESS, [sys.executable, "-m", "fedloom.embedded", "config.json"], {}),
        chaincode.build_process_spec(
            network.organisation_directories[0], network.get_servers("chaincode")[0], str(binary), CHAINCODE
        ),
    ]
