"""An organisation's side of its nodes' certificates: issuing, listing, renewing and revoking them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from pydantic import BaseModel

from fedloom.common.errors import JobError, UserError
from fedloom.ledger.errors import LedgerError, RevocationPendingError
from fedloom.ledger.profile import Profile
from fedloom.network import identities, revocation_publisher
from fedloom.network.admin_client import AdminClient
from fedloom.network.certificate_register import CertificateRegister, RegisterEntry, derive_serial, edit_register
from fedloom.network.enrolment import Grant, parse_request, validate_identity_name
from fedloom.network.organisation_layout import ESTABLISHED_FILE, OrganisationDirectory
from fedloom.network.pki import LIFETIME
from fedloom.network.register_sync import (
    LedgerState,
    lock_authority,
    pull_register,
    record_entries,
    synchronise_register,
)

DEFAULT_VALIDITY_DAYS = 365


class NodeCertificate(BaseModel):
    """A node's latest certificate. `serial` is hexadecimal.

    `pending` means that its revocation is not on both channels yet. Only such a node can lack a known certificate.
    """

    name: str
    serial: str | None = None
    issued: datetime | None = None
    expires: datetime | None = None
    state: Literal["valid", "expired", "pending", "revoked"]


@dataclass(frozen=True)
class CertificateListing:
    """Each node's latest certificate, sorted by node name."""

    certificates: list[NodeCertificate]
    is_from_ledger: bool
    """If False, the ledger was unreachable, and the local register may lack nodes and revocations."""


def list_certificates(organisation_directory: OrganisationDirectory) -> CertificateListing:
    """Return the nodes' certificates according to the ledger or, if it is unreachable, the local register."""
    is_from_ledger = False
    with AdminClient(organisation_directory) as admin, suppress(LedgerError):
        pull_register(admin)
        is_from_ledger = True
    register = CertificateRegister.from_directory(organisation_directory)
    latest_entries, pending_names = {entry.name: entry for entry in register.entries}, register.pending_names
    certificates = [
        _describe_node(name, latest_entries.get(name), name in pending_names)
        for name in sorted(latest_entries.keys() | pending_names)
    ]
    return CertificateListing(certificates, is_from_ledger)


def issue_certificate(
    organisation_directory: OrganisationDirectory, request: str, days: int = DEFAULT_VALIDITY_DAYS
) -> Grant:
    """Issue node certificates, valid for `days`, for the name and the keys in the PEM text `request`."""
    name, keys = parse_request(request)
    with _open_issuer(organisation_directory, days) as issuer:
        return issuer.issue_grant(name, keys)


def issue_local_certificate(organisation_directory: OrganisationDirectory, request: str) -> Grant:
    """Issue certificates for a node whose keys are in the organisation directory. The ledger need not be running."""
    with AdminClient(organisation_directory) as admin, lock_authority(organisation_directory):
        grant = _Issuer(admin, LedgerState(), LIFETIME.days).issue_grant(*parse_request(request))
        entries = CertificateRegister.from_directory(organisation_directory).entries
        try:
            record_entries(admin, [entry for entry in entries if not entry.is_recorded])
        except LedgerError:
            revocation_publisher.schedule_retries(organisation_directory)
    return grant


def renew_certificate(
    organisation_directory: OrganisationDirectory, name: str, days: int = DEFAULT_VALIDITY_DAYS
) -> Grant:
    """Issue new certificates for the keys of the node `name`. The previous ones stay valid until they expire."""
    with _open_issuer(organisation_directory, days) as issuer:
        latest_entry = _get_latest_entry(organisation_directory, name)
        if latest_entry.revoked:
            raise UserError(f"The node {name} is revoked. Issue a certificate for a new request instead.")
        return issuer.issue_grant(name, [certificate.public_key() for certificate in latest_entry.parsed_certificates])


def revoke_certificate(organisation_directory: OrganisationDirectory, name: str) -> list[str]:
    """Revoke every certificate of the node `name`, and return once both channels have committed the revocation.

    The result names the peers on which an event stream of the node may still be open. If the ledger does not confirm
    the revocation, raise `RevocationPendingError`.
    """
    with edit_register(organisation_directory) as register:
        issue_times = [entry.issued for entry in register.get_entries(validate_identity_name(name))]
        register.pending_revocations[name] = max([datetime.now(UTC), *issue_times])
    try:
        failed_peers = revocation_publisher.publish_revocations(organisation_directory)
    except JobError as error:
        if name in CertificateRegister.from_directory(organisation_directory).pending_names:
            hint = "" if issue_times else " The local register has no node of that name, so check its spelling."
            raise RevocationPendingError(
                f"The revocation of {name} is pending: it is not on the ledger yet, and is retried automatically."
                f"{hint} {error}"
            ) from error
        failed_peers = [peer.path for peer in organisation_directory.site.get_servers("peer")]
    _get_latest_entry(organisation_directory, name)
    return failed_peers


@dataclass(frozen=True)
class _Issuer:
    """Issues certificates that are valid for `days`, while `lock_authority` is held."""

    admin: AdminClient
    ledger_state: LedgerState
    days: int

    def issue_grant(self, name: str, keys: Sequence[Any]) -> Grant:
        """Issue and record certificates for `name` and `keys`, unless another node has the name or a key is revoked."""
        directory, key_serials = self.admin.organisation_directory, [derive_serial(key) for key in keys]
        register = CertificateRegister.from_directory(directory)
        if (register.revoked_key_serials | self.ledger_state.revoked_serials).intersection(key_serials):
            raise UserError(f"The request of {name} has keys that were revoked. Create a request in a new directory.")
        if any(not entry.revoked and entry.key_serials != key_serials for entry in register.get_entries(name)):
            raise UserError(
                f"{directory.name} already has a node {name}. Renew or revoke its certificate, or use another name."
            )
        # A random serial number could be lost with the local register, unless the ledger records it.
        is_renewal = self.ledger_state.can_record and any(each.serial == key_serials[0] for each in register.entries)
        certificates = identities.issue_certificate_pair(
            directory,
            name,
            identities.ORGANISATIONAL_UNITS["node"],
            keys,
            lifetime=timedelta(self.days),
            serial=None if is_renewal else key_serials[0],
        )
        entry = RegisterEntry(name=name, issued=datetime.now(UTC), certificates=certificates)
        if self.ledger_state.can_record:
            record_entries(self.admin, [entry])
        else:
            with edit_register(directory) as register:
                register.entries.append(entry)
        return _build_grant(directory, self.admin.profile, entry)


@contextmanager
def _open_issuer(organisation_directory: OrganisationDirectory, days: int) -> Iterator[_Issuer]:
    """Yield an issuer once the register is current. Only an organisation that has never run may lack the ledger."""
    if not 1 <= days <= LIFETIME.days:
        raise UserError(f"A certificate cannot be valid for {days} days. Choose from 1 to {LIFETIME.days}.")
    has_run = organisation_directory.is_local or (organisation_directory.path / ESTABLISHED_FILE).exists()
    with AdminClient(organisation_directory) as admin, lock_authority(organisation_directory):
        ledger_state = LedgerState()
        try:
            with suppress(*(() if has_run else (LedgerError,))):
                ledger_state = synchronise_register(admin)
            yield _Issuer(admin, ledger_state, days)
        except LedgerError as error:
            raise JobError(
                "No certificate was issued, because only the ledger knows which nodes are revoked. "
                f"Retry when it accepts transactions. {error}"
            ) from error


def _build_grant(organisation_directory: OrganisationDirectory, admin_profile: Profile, entry: RegisterEntry) -> Grant:
    site = organisation_directory.site
    peers = tuple(peer.address for peer in site.get_servers("peer"))
    return Grant(
        connection=admin_profile.connection.model_copy(update={"name": entry.name, "role": "node", "peers": peers}),
        store=f"{site.host}:{site.store_port}",
        certificate=entry.certificates[0],
        tls_certificate=entry.certificates[1],
    )


def _describe_node(name: str, entry: RegisterEntry | None, is_pending: bool) -> NodeCertificate:
    if not entry:
        return NodeCertificate(name=name, state="pending")
    expires = entry.parsed_certificates[0].not_valid_after_utc
    node = NodeCertificate(name=name, serial=f"{entry.serial:x}", issued=entry.issued, expires=expires, state="valid")
    if entry.revoked:
        node.state = "pending" if is_pending else "revoked"
    elif expires <= datetime.now(UTC):
        node.state = "expired"
    return node


def _get_latest_entry(organisation_directory: OrganisationDirectory, name: str) -> RegisterEntry:
    if not (entries := CertificateRegister.from_directory(organisation_directory).get_entries(name)):
        raise UserError(
            f"{organisation_directory.name} has no node {name[:100]!r}. `fedloom cert list` lists its nodes."
        )
    return entries[-1]
