"""The schema of the file that `python -m fedloom.embedded CONFIG.json` reads. Certificates and keys are PEM files."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from fedloom.common.addresses import is_loopback, split_address


def _require_loopback(address: str) -> str:
    host, port = split_address(address)
    if not (is_loopback(host) and port):
        raise ValueError("the embedded ledger uses loopback only: give an address such as 127.0.0.1:7051")
    return address


LoopbackAddress = Annotated[str, AfterValidator(_require_loopback)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class OrganisationConfig(_Section):
    """One organisation's roots and peer."""

    name: str
    """Its MSP id."""
    address: LoopbackAddress
    """The address of its Gateway. Each organisation has a port of its own."""
    signing_root: Path
    tls_root: Path
    peer: Path
    """A directory whose cert.pem and key.pem endorse, and whose tls-cert.pem and tls-key.pem serve `address`."""


class OrdererConfig(_Section):
    """The orderer's organisation and identity."""

    organisation: str
    """Its MSP id, which may be a member's."""
    signing_root: Path
    tls_root: Path
    identity: Path
    """A directory whose cert.pem and key.pem sign the blocks."""


class ChaincodeConfig(_Section):
    """The chaincode service, and the TLS credentials with which the ledger connects to it."""

    address: LoopbackAddress
    id: str
    """The CHAINCODE_ID that it was started with."""
    tls_root: Path
    """The issuer of the chaincode's server certificate."""
    client_certificate: Path
    client_key: Path


class EmbeddedConfig(_Section):
    """The whole file. `database` is the path of the SQLite file."""

    database: Path
    channels: tuple[str, ...] = Field(min_length=1)
    organisations: tuple[OrganisationConfig, ...] = Field(min_length=1)
    orderer: OrdererConfig
    chaincode: ChaincodeConfig
