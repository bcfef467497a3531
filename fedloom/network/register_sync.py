"""Synchronises an organisation's certificate register with the ledger, in both directions.

The ledger's register `certificates` has every certificate that was issued, and each channel's configuration has the
revocation list. Neither ever shrinks, so an old copy of the local register undoes nothing.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedloom.common.retry import poll_until
from fedloom.ledger.channel_config import (
    compute_config_update,
    read_organisations,
    replace_revocation_list,
    sign_update,
)
from fedloom.ledger.errors import LedgerError, Unavailable
from fedloom.ledger.profile import CHANNELS
from fedloom.ledger.register import TIMEOUT_SECONDS, LedgerRegister, RegisterUnsupportedError
from fedloom.network.admin_client import AdminClient
from fedloom.network.certificate_register import CertificateRegister, RegisterEntry, edit_register
from fedloom.network.directories import lock_directory
from fedloom.network.organisation_layout import OrganisationDirectory
from fedloom.network.pki import CertificateAuthority

REGISTER_NAME = "certificates"


@dataclass(frozen=True)
class LedgerState:
    """What a synchronisation learnt beyond the register's entries."""

    revoked_serials: frozenset[int] = frozenset()
    can_record: bool = False
    """Whether the chaincode in force has registers."""


def lock_authority(organisation_directory: OrganisationDirectory) -> AbstractContextManager[None]:
    """Return the lock that serialises the organisation's issues and synchronisations."""
    return lock_directory(organisation_directory.path / "ca")


def pull_register(admin: AdminClient) -> None:
    """Merge the ledger's certificates and revocations into the local register, without a transaction."""
    serials_by_channel = {channel: _read_revoked_serials(admin, channel) for channel in CHANNELS}
    with edit_register(admin.organisation_directory) as register:
        register.merge_revocation_lists(serials_by_channel)
    with suppress(RegisterUnsupportedError):
        ledger_entries = LedgerRegister(admin, REGISTER_NAME).read_entries()
        with edit_register(admin.organisation_directory) as register:
            register.merge_ledger_entries(ledger_entries)
            register.merge_revocation_lists(serials_by_channel)


def synchronise_register(admin: AdminClient) -> LedgerState:
    """Make the local register and the ledger agree, and complete the pending revocations. Hold `lock_authority`."""
    directory, ledger_register = admin.organisation_directory, LedgerRegister(admin, REGISTER_NAME)
    requests = CertificateRegister.from_directory(directory).pending_revocations
    # The known revocations go first, because a config update needs no chaincode and no other organisation's peer.
    revoked_serials, can_record = _publish_revocations(admin), False
    with suppress(RegisterUnsupportedError):
        ledger_register.wait_until_current()
        ledger_entries = ledger_register.read_entries()
        with edit_register(directory) as register:
            register.merge_ledger_entries(ledger_entries)
        revoked_serials, can_record = _publish_revocations(admin), True
        record_entries(admin, [entry for entry in register.entries if not entry.is_recorded])
    with edit_register(directory) as register:
        register.pending_revocations = dict(register.pending_revocations.items() - requests.items())
    return LedgerState(revoked_serials, can_record)


def record_entries(admin: AdminClient, entries: Iterable[RegisterEntry]) -> None:
    """Append `entries` to the ledger's register, and mark or add them as recorded in the local one."""
    if not (entries_by_id := {entry.ledger_id: entry for entry in entries}):
        return
    values = {entry_id: entry.ledger_value for entry_id, entry in entries_by_id.items()}
    LedgerRegister(admin, REGISTER_NAME).append_entries(values)
    with edit_register(admin.organisation_directory) as register:
        recorded_values = {entry.ledger_id: entry.ledger_value for entry in register.entries if entry.is_recorded}
        register.merge_ledger_entries(recorded_values | values)


def _publish_revocations(admin: AdminClient) -> frozenset[int]:
    """Make both channels list every serial number that either channel or the register has revoked, and return those."""
    directory = admin.organisation_directory
    configs = {channel: admin.get_channel_config(channel, TIMEOUT_SECONDS) for channel in CHANNELS}
    serials_by_channel = {channel: _get_revoked_serials(config, directory.name) for channel, config in configs.items()}
    with edit_register(directory) as register:
        register.merge_revocation_lists(serials_by_channel)
    serials = frozenset(register.revoked_serials).union(*serials_by_channel.values())
    if outdated_channels := [channel for channel in CHANNELS if serials_by_channel[channel] != serials]:
        for channel in outdated_channels:
            _replace_revocation_list(admin, channel, configs[channel], serials)
        with edit_register(directory) as register:
            register.merge_revocation_lists(dict.fromkeys(CHANNELS, serials))
    return serials


def _replace_revocation_list(admin: AdminClient, channel: str, config: Any, serials: frozenset[int]) -> None:
    """Commit a list of `serials`. The update names the version of the list in `config`, so a stale one is rejected."""
    directory = admin.organisation_directory
    revocation_list = CertificateAuthority.from_directory(directory.path / "ca").build_revocation_list(serials)
    update = compute_config_update(channel, config, replace_revocation_list(config, directory.name, revocation_list))
    admin.update_channel_config(channel, config, update, [sign_update(update, admin.signer)])
    # The next config block can be another organisation's.
    read_serials = partial(_read_revoked_serials, admin, channel)
    if not poll_until(lambda: serials <= read_serials(), interval_seconds=0.05, timeout_seconds=TIMEOUT_SECONDS):
        raise Unavailable(f"The revocation list of channel {channel} was submitted, but is not in a block yet.")


def _read_revoked_serials(admin: AdminClient, channel: str) -> frozenset[int]:
    return _get_revoked_serials(admin.get_channel_config(channel, TIMEOUT_SECONDS), admin.organisation_directory.name)


def _get_revoked_serials(config: Any, organisation: str) -> frozenset[int]:
    if not (member := read_organisations(config).get(organisation)):
        raise LedgerError(f"{organisation} is not a member of the consortium.")
    return member.revoked_serial_numbers
