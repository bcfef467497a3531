"""Completes an organisation's pending revocations, and retries them while the ledger is down.

On its own host, an organisation's reconciler retries. A local network has none, so it starts
`python -m fedloom.network.revocation_publisher` in a subdirectory of the organisation directory when it needs one.
"""

import sys
import time
from contextlib import suppress
from pathlib import Path

from fedloom.common.errors import JobError, UserError
from fedloom.ledger.profile import CHANNELS
from fedloom.network import processes
from fedloom.network.admin_client import AdminClient
from fedloom.network.certificate_register import CertificateRegister
from fedloom.network.organisation_layout import OrganisationDirectory
from fedloom.network.peer_sessions import close_revoked_sessions
from fedloom.network.register_sync import lock_authority, synchronise_register

_PROCESS = "publisher"
_RETRY_INTERVAL_SECONDS = 2


def publish_revocations(organisation_directory: OrganisationDirectory) -> list[str]:
    """Synchronise the register, and end revoked sessions. Return the peers on which some may still be open.

    Whatever is left, also after a `JobError`, is retried in the background.
    """
    try:
        with AdminClient(organisation_directory) as admin:
            with lock_authority(organisation_directory):
                has_revocations = synchronise_register(admin).revoked_serials
            if not has_revocations:
                return []
            for channel in CHANNELS:
                admin.get_head(channel)
            failed_peers = close_revoked_sessions(organisation_directory, admin.watermark)
    except BaseException:
        schedule_retries(organisation_directory)
        raise
    if failed_peers:
        schedule_retries(organisation_directory)
    return failed_peers


def resume_revocations(organisation_directory: OrganisationDirectory) -> None:
    """Call `publish_revocations` after a local network's start or upgrade, unless there is nothing to publish."""
    with suppress(JobError, UserError):  # `fedloom doctor` reports a pending revocation and a corrupt register.
        register = CertificateRegister.from_directory(organisation_directory)
        if register.is_ahead_of_ledger or register.revoked_serials:
            publish_revocations(organisation_directory)


def retry_revocations(admin: AdminClient) -> str:
    """Run one pass of the background retry. Return a sentence that names the pending revocations, or ""."""
    directory = admin.organisation_directory
    try:
        if CertificateRegister.from_directory(directory).is_ahead_of_ledger:
            with lock_authority(directory), suppress(JobError):
                synchronise_register(admin)
        names = ", ".join(sorted(CertificateRegister.from_directory(directory).pending_names))
    except UserError as error:
        return str(error)
    finally:
        close_revoked_sessions(directory, admin.watermark)
    return f"The revocation of {names} is pending." if names else ""


def schedule_retries(organisation_directory: OrganisationDirectory) -> None:
    """Start the retry process if the organisation belongs to a running local network."""
    if organisation_directory.is_local and processes.is_supervised(organisation_directory.supervised_path):
        command = [sys.executable, "-P", "-m", "fedloom.network.revocation_publisher"]
        spec = processes.ProcessSpec(organisation_directory.get_process_name(_PROCESS), command, {})
        with suppress(FileNotFoundError):  # The network has just stopped, and its next start retries.
            processes.add_to_plan(organisation_directory.supervised_path, [spec])


def main() -> None:
    """Retry periodically, and log each change of the result."""
    previous_message = ""
    with AdminClient(OrganisationDirectory.from_path(Path(".."))) as admin:
        while True:
            if (message := retry_revocations(admin)) != previous_message:
                print(f"{time.ctime()}: {message or 'No revocation is pending.'}", flush=True)
                previous_message = message
            time.sleep(_RETRY_INTERVAL_SECONDS)


if __name__ == "__main__":
    main()
