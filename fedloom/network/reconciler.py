"""`python -m fedloom.network.reconciler`: the control loop that keeps one organisation in sync with its consortium.

It runs in a subdirectory of the organisation directory. It retries pending revocations and ends revoked sessions,
approves the chaincode version that the operator chose, updates the pool collection's members to match the channel's,
and commits a definition that a majority has approved. It makes no decision of its own. It writes a status message for
`fedloom org status`, and the marker `ESTABLISHED_FILE`.
"""

import time
from pathlib import Path

from fedloom.common.errors import JobError
from fedloom.common.files import PRIVATE_FILE_MODE, write_atomically
from fedloom.ledger.channel_config import read_organisations
from fedloom.ledger.errors import LedgerError, Unavailable
from fedloom.ledger.profile import CHANNELS, MAIN_CHANNEL
from fedloom.network import chaincode_lifecycle, health, revocation_publisher, service_specs
from fedloom.network.admin_client import AdminClient
from fedloom.network.organisation_control import READY_PREFIX
from fedloom.network.organisation_layout import ESTABLISHED_FILE, STATE_FILE, OrganisationDirectory
from fedloom.network.startup_monitor import StartupMonitor

_READY_INTERVAL_SECONDS = 3
_RETRY_INTERVAL_SECONDS = 0.5


def reconcile_organisation(admin: AdminClient) -> str:
    """Run one pass, and return the status message of a ready organisation. A `JobError` says why it is not ready."""
    organisation_directory = admin.organisation_directory
    try:
        organisations = read_organisations(admin.get_channel_config(MAIN_CHANNEL))
    except Unavailable:
        raise
    except LedgerError as error:
        raise JobError(
            f"Its peers do not list {organisation_directory.name} as a member. "
            "It has not been added, or they have not received that block yet."
        ) from error
    health.require_raft_leaders(admin)
    pending_upgrade = ""
    for channel in CHANNELS:
        try:
            chaincode_lifecycle.approve_and_commit(admin, channel)
        except chaincode_lifecycle.NoMajorityError as error:
            if not chaincode_lifecycle.get_committed_definition(admin, channel):
                raise
            pending_upgrade = f" {error}"
    health.require_chaincode(admin)
    if not (marker_file := organisation_directory.path / ESTABLISHED_FILE).exists():
        aggregator_spec = service_specs.build_aggregator_spec(organisation_directory)
        StartupMonitor(organisation_directory.path).start_processes([aggregator_spec])
        marker_file.touch(PRIVATE_FILE_MODE)
    members = ", ".join(organisations)
    versions = " and ".join(sorted(chaincode_lifecycle.get_committed_versions(admin)))
    return f"{READY_PREFIX}. Members: {members}. Chaincode in force: {versions}.{pending_upgrade}"


def main() -> None:
    """Reconcile periodically, and log and store each change of the status message."""
    organisation_directory, previous_state = OrganisationDirectory.from_path(Path("..")), ""
    with AdminClient(organisation_directory) as admin:
        while True:
            pending_revocations = revocation_publisher.retry_revocations(admin)
            try:
                state = reconcile_organisation(admin)
            except JobError as error:
                state = f"Waiting. {error}"
            state = f"{state} {pending_revocations}".rstrip()
            if state != previous_state:
                print(f"{time.ctime()}: {state}", flush=True)
                write_atomically(organisation_directory.path / STATE_FILE, state)
                previous_state = state
            time.sleep(_READY_INTERVAL_SECONDS if state.startswith(READY_PREFIX) else _RETRY_INTERVAL_SECONDS)


if __name__ == "__main__":
    main()
