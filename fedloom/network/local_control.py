"""Starts, inspects, upgrades and stops a local network, whose organisations all run on this machine."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from fedloom.common.errors import UserError
from fedloom.common.files import create_private_directory
from fedloom.network import chaincode, ports, processes
from fedloom.network.directories import lock_directory
from fedloom.network.fabric_release import FabricBinaries, require_fabric_binaries
from fedloom.network.local_layout import NETWORK_MANIFEST, LedgerKind, Network
from fedloom.network.processes import ProcessSpec, ProcessStatus
from fedloom.network.sites import Server
from fedloom.network.startup_monitor import StartupMonitor

# Other modules are imported inside functions: `get_network_status` and `stop_network` need none of them, and importing
# gRPC then overlaps with the startup of the processes.

_RUNTIME_DIRECTORIES = ("ledger", processes.SUPERVISOR)


@dataclass(frozen=True)
class NetworkStatus:
    """A local network and the state of its processes."""

    network: Network
    is_running: bool
    """Whether the supervisor is running, and so restarts any process that is down."""
    processes: tuple[ProcessStatus, ...]


def start_network(
    directory: Path, *, embedded: bool = False, detach: bool = True, services: bool = False, containers: bool = False
) -> Network:
    """Create or resume the network in `directory`, and return once it accepts transactions.

    A running network is not restarted. Without `detach`, the processes that this call starts exit with the calling
    process, even if that is killed. `services` also starts each organisation's aggregator and gateway. With
    `containers`, the peers and orderers are run externally, by Docker Compose.
    """
    from fedloom.network.service_specs import migrate_plan

    directory = directory.resolve()
    kind: LedgerKind = "embedded" if embedded else "fabric"
    try:
        _load_existing_network(directory, kind)  # Report an unusable directory before the slow chaincode build.
        binaries = {} if embedded else require_fabric_binaries()
        chaincode_binary = chaincode.build_binary()
        create_private_directory(directory)
        with lock_directory(directory), ExitStack() as stack:
            network = _load_existing_network(directory, kind)
            if network and network.established and processes.is_supervised(directory):
                migrate_plan(directory)
                _wait_until_ready(network, binaries, StartupMonitor(directory))
            else:
                processes.stop_processes(directory)
                if not (network and network.established):
                    network = Network.from_ports(directory, kind, stack.enter_context(ports.reserve_block()))
                    _create_network(network, binaries, chaincode_binary)
                elif not containers:
                    required_ports = [port for site in network.sites for port in site.ports]
                    ports.require_free(required_ports, f"The network in {directory}")
                specs = _build_process_specs(network, {} if containers else binaries, chaincode_binary)
                supervisor = stack.enter_context(processes.start_supervisor(directory, specs, detach))
                _wait_until_ready(network, binaries, StartupMonitor(directory, supervisor), chaincode_binary)
                network = replace(network, established=True)
                network.write_manifest()
            _resume_revocations(network)
            if services:
                _start_services(network)
            return network
    except OSError as error:
        raise UserError(
            f"Cannot start a network in {directory}: {error}. Fix that, or use another directory."
        ) from error


def upgrade_network(directory: Path, source: Path | None = None) -> str:
    """Upgrade a running network to the bundled chaincode, or to the Go module `source`, and return its version."""
    from fedloom.network.service_specs import migrate_plan

    network, chaincode_binary = open_network(directory), chaincode.build_binary(source)
    with lock_directory(network.directory):
        migrate_plan(network.directory)
        monitor = StartupMonitor(network.directory)
        if network.kind == "embedded":
            monitor.start_processes(_build_process_specs(network, {}, chaincode_binary))
        binaries = require_fabric_binaries() if network.kind == "fabric" else {}
        _wait_until_ready(network, binaries, monitor, chaincode_binary)
        _resume_revocations(network)
    return chaincode_binary.name


def stop_network(directory: Path) -> None:
    """Stop every process of the network in `directory`. The ledger's data is kept."""
    directory = Network.from_directory(directory).directory
    with lock_directory(directory):
        processes.stop_processes(directory)


def get_network_status(directory: Path) -> NetworkStatus:
    """Return the status of the network in `directory`, without contacting its ledger."""
    network = Network.from_directory(directory)
    is_running = network.established and processes.is_supervised(network.directory)
    return NetworkStatus(network, is_running, tuple(processes.list_processes(network.directory)))


def open_network(directory: Path) -> Network:
    """Return the network in `directory`, or raise `UserError` if it is not running."""
    status = get_network_status(directory)
    if not status.is_running:
        raise UserError(f"The network in {directory} is not running. Start it with `{status.network.up_command}`.")
    return status.network


@contextmanager
def running(folder: Path, *, embedded: bool = False, services: bool = False) -> Iterator[Network]:
    """Start the network in the directory `folder`, and stop it when the block or the calling process exits."""
    network = start_network(folder, embedded=embedded, detach=False, services=services)
    try:
        yield network
    finally:
        stop_network(network.directory)


def _load_existing_network(directory: Path, kind: LedgerKind) -> Network | None:
    """Return the network in `directory`, or None if a new one may be created there."""
    # List before testing for the manifest: a concurrent `start_network` writes the manifest before any other file.
    file_names = [path.name for path in directory.iterdir()] if directory.is_dir() else []
    if (directory / NETWORK_MANIFEST).exists():
        network = Network.from_directory(directory)
        if network.established and network.kind != kind:
            raise UserError(
                f"{directory} holds a network of the {network.kind} kind, which cannot become {kind}. "
                f"Resume it with `{network.up_command}`, or use another directory."
            )
        return network
    if directory.is_file() or any(not name.startswith(f".{NETWORK_MANIFEST}.") for name in file_names):
        raise UserError(f"{directory} is neither an empty directory nor a network. Use a new or empty directory.")
    return None


def _create_network(network: Network, binaries: FabricBinaries, chaincode_binary: Path) -> None:
    from fedloom.network import identities, service_specs

    network.write_manifest()
    for name in (*network.organisations, *_RUNTIME_DIRECTORIES):
        shutil.rmtree(network.directory / name, ignore_errors=True)  # Left by a first start that failed.
    for organisation_directory in network.organisation_directories:
        identities.create_organisation_keys(organisation_directory)
        service_specs.write_default_configs(organisation_directory)
    if network.kind == "embedded":
        from fedloom.network import local_embedded

        local_embedded.configure_network(network)
    else:
        from fedloom.network import local_fabric

        local_fabric.configure_network(network, binaries, chaincode_binary)


def _build_process_specs(network: Network, binaries: FabricBinaries, chaincode_binary: Path) -> list[ProcessSpec]:
    if network.kind == "embedded":
        from fedloom.network import local_embedded

        return local_embedded.build_process_specs(network, chaincode_binary)
    from fedloom.network import local_fabric

    return local_fabric.build_process_specs(network, binaries)


def _wait_until_ready(
    network: Network, binaries: FabricBinaries, monitor: StartupMonitor, chaincode_binary: Path | None = None
) -> None:
    """Wait until every peer can collect every organisation's endorsement on both channels."""
    from fedloom.ledger.client import Client
    from fedloom.ledger.profile import Profile
    from fedloom.network.health import require_chaincode

    def wait_for_peer(peer: Server) -> None:
        profile = Profile.load(network.get_organisation_directory(peer.organisation).admin_identity)
        connection = profile.connection.model_copy(update={"peers": (peer.address,)})
        with Client(replace(profile, connection=connection)) as client:
            monitor.retry_step(lambda: require_chaincode(client, network.organisations))

    monitor.wait_until_listening(network.ports)
    if network.kind == "fabric":
        from fedloom.network.local_fabric import reconcile_network

        reconcile_network(network, binaries, monitor, chaincode_binary)
    monitor.run_concurrently(wait_for_peer, network.get_servers("peer"))


def _resume_revocations(network: Network) -> None:
    from fedloom.network.revocation_publisher import resume_revocations

    for organisation_directory in network.organisation_directories:
        resume_revocations(organisation_directory)


def _start_services(network: Network) -> None:
    """Start gateways and aggregators, without waiting for their imports. A gateway's port queues early connections."""
    from fedloom.network.service_specs import build_aggregator_spec, build_gateway_spec

    directories = network.organisation_directories
    specs = [*map(build_gateway_spec, directories), *map(build_aggregator_spec, directories)]
    StartupMonitor(network.directory).start_processes(specs)
