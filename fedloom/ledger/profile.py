"""An identity's credentials and peer addresses, loaded from its directory, and the ledger's fixed names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from fedloom.common.errors import UserError

Role = Literal["admin", "aggregator", "node"]

MAIN_CHANNEL = "training"
POOL_CHANNEL = "pool"
CHANNELS = (MAIN_CHANNEL, POOL_CHANNEL)
CHAINCODE = "fedloom"
POOL_COLLECTION = "samples"
JOB_NAME_PATTERN = r"[A-Za-z0-9_.-]{1,64}"
LOCAL_REVOCATION_FILE = "revocation-list.pem"
"""In an aggregator's identity directory: its organisation's revocations, including those that are still pending."""


class Connection(BaseModel):
    """The public part of a profile, kept in `connection.json`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    organisation: str
    name: str
    role: Role
    peers: tuple[str, ...]
    """`host:port` of the organisation's own gateway peers."""
    tls_roots: dict[str, str]
    """Each organisation's TLS root certificate, as PEM."""


@dataclass(frozen=True)
class Profile:
    """An identity's signing and TLS credentials, as PEM, with its connection."""

    connection: Connection
    certificate: bytes
    key: bytes
    tls_certificate: bytes
    tls_key: bytes

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read an identity's directory. Raise UserError if a file is missing or invalid."""
        try:
            return cls(
                Connection.model_validate_json((directory / "connection.json").read_bytes()),
                *((directory / name).read_bytes() for name in ("cert.pem", "key.pem", "tls-cert.pem", "tls-key.pem")),
            )
        except (OSError, ValidationError) as error:
            raise UserError(
                f"{directory} is not an identity's directory ({error}). Name one under an organisation's `users`, "
                "or one that `fedloom cert accept` has completed."
            ) from error
