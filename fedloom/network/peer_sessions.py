"""Ends the event streams of revoked identities on Fabric, by restarting the peers one at a time.

A peer checks access to the Gateway's ChaincodeEvents only when the stream opens (`internal/pkg/gateway` in Fabric
3.1.5), and has no setting or call that closes a session. Other clients fail over, and resume at their checkpoints.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256

from pydantic import BaseModel

from fedloom.common.errors import JobError
from fedloom.common.files import write_atomically
from fedloom.common.retry import retry_call
from fedloom.ledger.channel_config import read_organisations
from fedloom.ledger.client import Client, Watermark
from fedloom.ledger.errors import LedgerError
from fedloom.ledger.profile import CHANNELS, Profile
from fedloom.network import health, processes
from fedloom.network.directories import lock_directory
from fedloom.network.local_layout import Network
from fedloom.network.organisation_layout import OrganisationDirectory
from fedloom.network.sites import Server

MIN_RESTART_INTERVAL_SECONDS = 600
"""It applies to other organisations' changes, so that no member can keep this organisation's peers restarting."""
_STATE_FILE = "sessions.json"
_QUERY_TIMEOUT_SECONDS = 5
_RESTART_TIMEOUT_SECONDS = 60


class SessionState(BaseModel):
    """The revocations that no open session of one peer predates."""

    revocation_digests: dict[str, str] = {}
    """For each member, the digest of the serial numbers that both channels have revoked, or "" if there are none."""
    restarted_at: float = 0

    def is_restart_due(self, digests: dict[str, str], own_organisation: str, min_interval_seconds: float) -> bool:
        """Return whether to restart now, given the current `revocation_digests`."""
        changed_organisations = self.find_changed_organisations(digests)
        is_rate_limited = abs(time.time() - self.restarted_at) < min_interval_seconds
        return own_organisation in changed_organisations or bool(changed_organisations and not is_rate_limited)

    def find_changed_organisations(self, digests: dict[str, str]) -> set[str]:
        """Return the organisations that have revoked a certificate, or have been removed, according to `digests`."""
        revoking = {name for name, digest in digests.items() if digest != self.revocation_digests.get(name, "")}
        return revoking | (self.revocation_digests.keys() - digests.keys())


def close_revoked_sessions(organisation_directory: OrganisationDirectory, watermark: Watermark) -> list[str]:
    """Restart each peer of this machine that has committed a revocation since its last restart.

    Return the peers that could not be handled: they are down, behind `watermark`, or not run by the supervisor.
    """
    if not organisation_directory.site.orderer_count:  # The embedded ledger ends such streams itself.
        return []
    if not organisation_directory.is_local:
        return _restart_peers(organisation_directory, watermark, None)
    network = Network.from_directory(organisation_directory.path.parent)
    with ThreadPoolExecutor() as executor:
        results = executor.map(lambda each: _restart_peers(each, watermark, network), network.organisation_directories)
        return [name for names in results for name in names]


def _restart_peers(directory: OrganisationDirectory, watermark: Watermark, network: Network | None) -> list[str]:
    peers, failed_peers = directory.site.get_servers("peer"), []
    profile = Profile.load(directory.admin_identity)
    with lock_directory(directory.path / peers[0].name):
        for peer, address in zip(peers, profile.connection.peers, strict=True):
            connection = profile.connection.model_copy(update={"peers": (address,)})
            try:
                with Client(replace(profile, connection=connection), watermark) as client:
                    _restart_peer_if_due(directory, peer, client, network)
            except JobError:
                failed_peers.append(peer.path)
    return failed_peers


def _restart_peer_if_due(
    directory: OrganisationDirectory, peer: Server, client: Client, network: Network | None
) -> None:
    """The digests are read from `peer` itself, because it accepts a revoked identity until it has that block."""
    state_file, state = directory.path / peer.name / _STATE_FILE, SessionState()
    with suppress(OSError, ValueError):
        state = SessionState.model_validate_json(state_file.read_bytes())
    digests = _read_revocation_digests(client)
    if state.is_restart_due(digests, directory.name, 0 if network else MIN_RESTART_INTERVAL_SECONDS):
        processes.restart_process(directory.supervised_path, directory.get_process_name(peer.name))
        state = SessionState(revocation_digests=digests, restarted_at=time.time())
        write_atomically(state_file, state.model_dump_json())
        retry_call(
            lambda: health.require_chaincode(client, network.organisations if network else ()),
            LedgerError,
            interval_seconds=0.2,
            timeout_seconds=_RESTART_TIMEOUT_SECONDS,
        )
    elif new_members := dict.fromkeys(digests.keys() - state.revocation_digests.keys(), ""):
        state.revocation_digests |= new_members
        write_atomically(state_file, state.model_dump_json())


def _read_revocation_digests(client: Client) -> dict[str, str]:
    main, pool = (read_organisations(client.get_channel_config(name, _QUERY_TIMEOUT_SECONDS)) for name in CHANNELS)
    digests = {}
    for name in main | pool:
        serials = frozenset.intersection(*(each[name].revoked_serial_numbers for each in (main, pool) if name in each))
        digests[name] = sha256(repr(sorted(serials)).encode()).hexdigest() if serials else ""
    return digests
