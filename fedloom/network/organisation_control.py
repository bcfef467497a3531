"""Starts, inspects, upgrades and stops one consortium member on its own host."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedloom.common.errors import UserError
from fedloom.common.retry import poll_until
from fedloom.network import chaincode, ports, processes
from fedloom.network.directories import lock_directory
from fedloom.network.fabric_release import require_fabric_binaries
from fedloom.network.organisation_layout import ESTABLISHED_FILE, STATE_FILE, OrganisationDirectory
from fedloom.network.processes import ProcessStatus
from fedloom.network.startup_monitor import StartupMonitor

READY_PREFIX = "Ready"
"""The first word of the status message of an organisation that is ready."""


@dataclass(frozen=True)
class OrganisationStatus:
    """An organisation's status message and the state of its processes."""

    state: str
    processes: tuple[ProcessStatus, ...]

    @property
    def is_ready(self) -> bool:
        """Whether the reconciler's latest pass found that the ledger accepts transactions."""
        return self.state.startswith(READY_PREFIX)


def start_organisation(organisation_directory: OrganisationDirectory, *, detach: bool = True) -> None:
    """Start the organisation's processes, unless its supervisor is running.

    It does not wait for other organisations: the reconciler completes the setup once a majority is up. Without
    `detach`, the processes exit with the calling process.
    """
    from fedloom.network import chaincode_packages, channels, fabric, service_specs
    from fedloom.network.admin_client import AdminClient

    organisation_directory.require_own_host()
    path, site = organisation_directory.path, organisation_directory.site
    with AdminClient(organisation_directory) as admin, lock_directory(path):
        if processes.is_supervised(path):
            service_specs.migrate_plan(path)
            return
        binaries = require_fabric_binaries()
        if not chaincode_packages.load_staged_packages(organisation_directory):
            chaincode_packages.stage_binary(organisation_directory, chaincode.build_binary())
        processes.stop_processes(path)
        ports.require_free(site.ports, site.name, site.interface)
        (path / STATE_FILE).unlink(missing_ok=True)
        specs = chaincode_packages.build_process_specs(organisation_directory)
        specs += fabric.build_process_specs(organisation_directory, binaries)
        with processes.start_supervisor(path, specs, detach) as supervisor:
            monitor = StartupMonitor(path, supervisor)
            monitor.wait_until_listening(server.port for server in site.servers)
            monitor.retry_step(lambda: channels.join_channels(admin, binaries))
            services = [service_specs.build_reconciler_spec(), service_specs.build_gateway_spec(organisation_directory)]
            if (path / ESTABLISHED_FILE).exists():
                services.append(service_specs.build_aggregator_spec(organisation_directory))
            monitor.start_processes(services)


def stop_organisation(organisation_directory: OrganisationDirectory) -> None:
    """Stop all processes of the organisation. The ledger's data is kept."""
    organisation_directory.require_own_host()
    with lock_directory(organisation_directory.path):
        processes.stop_processes(organisation_directory.path)


def get_organisation_status(organisation_directory: OrganisationDirectory) -> OrganisationStatus:
    """Return the status from the supervisor's and the reconciler's files, without contacting the ledger."""
    organisation_directory.require_own_host()
    path = organisation_directory.path
    if not processes.is_supervised(path):
        state = f"Not running. Start it with `{organisation_directory.up_command}`."
    else:
        state = (path / STATE_FILE).read_text() if (path / STATE_FILE).exists() else "Starting."
    return OrganisationStatus(state, tuple(processes.list_processes(path)))


def wait_until_ready(
    organisation_directory: OrganisationDirectory, on_state: Callable[[str], object]
) -> OrganisationStatus:
    """Wait until the organisation is ready, passing each distinct status message before that to `on_state`.

    There is no timeout, because readiness depends on when the other organisations start.
    """
    reported_states = set()

    def get_status_if_ready() -> OrganisationStatus | None:
        status = get_organisation_status(organisation_directory)
        if status.is_ready:
            return status
        require_running(organisation_directory)
        if status.state not in reported_states:
            reported_states.add(status.state)
            on_state(status.state)
        return None

    ready_status = poll_until(get_status_if_ready, interval_seconds=0.2)
    assert ready_status
    return ready_status


def require_running(organisation_directory: OrganisationDirectory) -> None:
    """Raise `UserError` unless the organisation has its own host and its supervisor is running."""
    organisation_directory.require_own_host()
    if not processes.is_supervised(organisation_directory.path):
        raise UserError(
            f"{organisation_directory.name} is not running. Start it with `{organisation_directory.up_command}`."
        )


def upgrade_organisation(organisation_directory: OrganisationDirectory, source: Path | None = None) -> str:
    """Start the bundled chaincode, or the Go module `source`, beside the committed one, and return its version.

    The reconciler then approves that version.
    """
    from fedloom.network import chaincode_lifecycle, chaincode_packages, service_specs
    from fedloom.network.admin_client import AdminClient

    require_running(organisation_directory)
    path, binary = organisation_directory.path, chaincode.build_binary(source)
    with AdminClient(organisation_directory) as admin, lock_directory(path):
        service_specs.migrate_plan(path)
        chaincode_lifecycle.set_desired_version(admin, binary)
        StartupMonitor(path).start_processes(chaincode_packages.build_process_specs(organisation_directory))
    return binary.name
