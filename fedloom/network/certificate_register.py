"""The organisation's local copy of its nodes' certificates and revocations, in `nodes/`. The ledger overrides it."""

from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, Self, TypeVar

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pydantic import AwareDatetime, BaseModel, Field, TypeAdapter, ValidationError

from fedloom.common.errors import UserError
from fedloom.common.files import create_private_directory, write_atomically
from fedloom.ledger.profile import LOCAL_REVOCATION_FILE
from fedloom.network.directories import lock_directory
from fedloom.network.organisation_layout import OrganisationDirectory
from fedloom.network.pki import CertificateAuthority

T = TypeVar("T")

_ENTRIES_FILE = "nodes/register.json"
_PENDING_FILE = "nodes/pending-revocations.json"


def derive_serial(key: Any) -> int:
    """Return the serial number of the first certificate for the public signing key `key`.

    Every revocation lists it, so the revocation list names the revoked keys, and a certificate that is issued for one
    of them without the ledger is invalid from the start.
    """
    digest = sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).digest()
    return int.from_bytes(digest[:20], "big") >> 1  # RFC 5280 allows 20 octets, including the sign bit.


class RegisterEntry(BaseModel):
    """One issue or renewal, with the signing and TLS certificates as PEM."""

    name: str
    issued: AwareDatetime
    certificates: tuple[str, str]
    revoked: bool = False
    is_published: bool = Field(default=False, alias="published")
    """Whether both channels' revocation lists had the serial number when they were last read."""
    is_recorded: bool = Field(default=False, alias="recorded")
    """Whether the ledger's register had the entry when it was last read."""

    @cached_property
    def parsed_certificates(self) -> list[x509.Certificate]:
        """The signing and TLS certificates."""
        return [x509.load_pem_x509_certificate(pem.encode()) for pem in self.certificates]

    @cached_property
    def key_serials(self) -> list[int]:
        """`derive_serial` of the signing and TLS keys, which identifies them."""
        return [derive_serial(certificate.public_key()) for certificate in self.parsed_certificates]

    @property
    def serial(self) -> int:
        """The serial number of both certificates."""
        return self.parsed_certificates[0].serial_number

    @property
    def revocation_serials(self) -> set[int]:
        """The serial numbers that revoke the certificates and their signing key."""
        return {self.serial, self.key_serials[0]}

    @property
    def ledger_id(self) -> str:
        """The entry's id in the ledger's register."""
        return sha256(self.certificates[0].encode()).hexdigest()

    @property
    def ledger_value(self) -> str:
        """The entry's value in the ledger's register."""
        return self.model_dump_json(include={"name", "issued", "certificates"})


_ENTRIES_ADAPTER = TypeAdapter(list[RegisterEntry])
_PENDING_ADAPTER = TypeAdapter(dict[str, AwareDatetime])


@dataclass
class CertificateRegister:
    """The known certificates in order of issue, and the revocations that the ledger has not confirmed."""

    entries: list[RegisterEntry]
    pending_revocations: dict[str, datetime]
    """The time of each request, by node name. It covers every earlier certificate of that name, known or not."""

    @classmethod
    def from_directory(cls, organisation_directory: OrganisationDirectory) -> Self:
        """Read the register. Missing files are empty."""
        register = cls(
            _read_json(organisation_directory.path / _ENTRIES_FILE, _ENTRIES_ADAPTER, b"[]"),
            _read_json(organisation_directory.path / _PENDING_FILE, _PENDING_ADAPTER, b"{}"),
        )
        register.propagate_revocations()
        return register

    @property
    def revoked_serials(self) -> set[int]:
        """The serial numbers that the revocation lists must have."""
        return {serial for entry in self.entries if entry.revoked for serial in entry.revocation_serials}

    @property
    def revoked_key_serials(self) -> set[int]:
        """The `key_serials` of every revoked entry."""
        return {key for entry in self.entries if entry.revoked for key in entry.key_serials}

    @property
    def pending_names(self) -> set[str]:
        """The nodes whose revocation is not known to be complete."""
        unpublished_names = {entry.name for entry in self.entries if entry.revoked and not entry.is_published}
        return unpublished_names | self.pending_revocations.keys()

    @property
    def is_ahead_of_ledger(self) -> bool:
        """Whether the ledger lacks a certificate or a revocation."""
        return bool(self.pending_names) or not all(entry.is_recorded for entry in self.entries)

    def get_entries(self, name: str) -> list[RegisterEntry]:
        """Return the entries of the node `name`, oldest first."""
        return [entry for entry in self.entries if entry.name == name]

    def merge_ledger_entries(self, ledger_entries: Mapping[str, str]) -> None:
        """Add the entries that only the ledger's register has, and update `is_recorded`."""
        known_ids = {entry.ledger_id for entry in self.entries}
        new_entries = (_parse_entry(value) for key, value in ledger_entries.items() if key not in known_ids)
        self.entries += [entry for entry in new_entries if entry and entry.ledger_id not in known_ids]
        self.entries.sort(key=lambda entry: entry.issued)
        for entry in self.entries:
            entry.is_recorded = entry.ledger_id in ledger_entries
        self.propagate_revocations()

    def merge_revocation_lists(self, serials_by_channel: Mapping[str, Set[int]]) -> None:
        """Revoke the entries that any channel has revoked, and update `is_published`."""
        for entry in self.entries:
            entry.revoked |= any(entry.revocation_serials & serials for serials in serials_by_channel.values())
            entry.is_published = all(entry.serial in serials for serials in serials_by_channel.values())
        self.propagate_revocations()

    def propagate_revocations(self) -> None:
        """Revoke the entries that a pending revocation covers, and those that have a revoked key."""
        for entry in self.entries:
            requested_at = self.pending_revocations.get(entry.name)
            entry.revoked |= requested_at is not None and entry.issued <= requested_at
        if revoked_keys := self.revoked_key_serials:
            for entry in self.entries:
                entry.revoked |= not revoked_keys.isdisjoint(entry.key_serials)


@contextmanager
def edit_register(organisation_directory: OrganisationDirectory) -> Iterator[CertificateRegister]:
    """Yield the register under a lock, and write back what has changed. Do not call the ledger meanwhile."""
    path = organisation_directory.path
    create_private_directory((path / _ENTRIES_FILE).parent)
    with lock_directory((path / _ENTRIES_FILE).parent):
        register = CertificateRegister.from_directory(organisation_directory)
        previously_revoked = register.revoked_serials
        yield register
        register.propagate_revocations()
        # Entries first: a completed revocation leaves the pending file only once they record it.
        _write_if_changed(path / _ENTRIES_FILE, _ENTRIES_ADAPTER.dump_json(register.entries, by_alias=True))
        _write_if_changed(path / _PENDING_FILE, _PENDING_ADAPTER.dump_json(register.pending_revocations))
        if (serials := register.revoked_serials) != previously_revoked:
            revocation_list = CertificateAuthority.from_directory(path / "ca").build_revocation_list(serials)
            write_atomically(path / "users/aggregator" / LOCAL_REVOCATION_FILE, revocation_list)


def _parse_entry(value: str) -> RegisterEntry | None:
    """Return None for a malformed `value`. It cannot be removed from the ledger, so it must not block revocations."""
    try:
        entry = RegisterEntry.model_validate_json(value)
        return entry if entry.key_serials else None
    except ValueError:
        return None


def _read_json(path: Path, adapter: TypeAdapter[T], default: bytes) -> T:
    try:
        return adapter.validate_json(path.read_bytes() if path.exists() else default)
    except ValidationError as error:
        raise UserError(
            f"{path} is corrupt. Delete it: the ledger has every certificate and every completed revocation."
        ) from error


def _write_if_changed(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        write_atomically(path, content)
