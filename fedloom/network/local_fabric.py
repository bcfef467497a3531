"""A local Fabric network: runs the setup steps of a consortium member for all organisations at once."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from fedloom.ledger.client import Watermark
from fedloom.ledger.profile import CHANNELS
from fedloom.network import chaincode_lifecycle, chaincode_packages, channels, fabric, health
from fedloom.network.admin_client import AdminClient
from fedloom.network.bundles import OrganisationBundle
from fedloom.network.fabric_release import FabricBinaries
from fedloom.network.genesis import GenesisBlocks
from fedloom.network.local_layout import Network
from fedloom.network.processes import ProcessSpec
from fedloom.network.startup_monitor import StartupMonitor


def configure_network(network: Network, binaries: FabricBinaries, chaincode_binary: Path) -> None:
    """Write each organisation's genesis blocks, server configuration and chaincode package. Its keys must exist."""
    bundles = list(map(OrganisationBundle.from_directory, network.organisation_directories))
    genesis = GenesisBlocks.from_bundles(bundles, is_local=True, binaries=binaries)
    for organisation_directory in network.organisation_directories:
        genesis.install_into(organisation_directory)
        fabric.configure_servers(organisation_directory)
        chaincode_packages.stage_binary(organisation_directory, chaincode_binary)


def build_process_specs(network: Network, binaries: FabricBinaries) -> list[ProcessSpec]:
    """Return the specs of the chaincode servers and, unless `binaries` is empty, of the orderers and peers."""
    directories = network.organisation_directories
    specs = [spec for directory in directories for spec in chaincode_packages.build_process_specs(directory)]
    if binaries:
        specs += [spec for directory in directories for spec in fabric.build_process_specs(directory, binaries)]
    return specs


def reconcile_network(
    network: Network, binaries: FabricBinaries, monitor: StartupMonitor, chaincode_binary: Path | None
) -> None:
    """Join the channels and commit the desired chaincode version, which becomes `chaincode_binary` if that is given."""
    watermark = Watermark()  # Shared, so that the admin who commits a definition reads the others' approvals.
    with ExitStack() as stack:
        admins = [
            stack.enter_context(AdminClient(directory, watermark)) for directory in network.organisation_directories
        ]

        def run_as_each_admin(step: Callable[[AdminClient], object]) -> None:
            monitor.run_concurrently(lambda admin: monitor.retry_step(partial(step, admin)), admins)

        def commit_definition(channel: str) -> None:
            run_as_each_admin(partial(chaincode_lifecycle.approve_definition, channel=channel))
            monitor.retry_step(partial(chaincode_lifecycle.approve_and_commit, admins[0], channel))

        run_as_each_admin(partial(channels.join_channels, binaries=binaries))
        if chaincode_binary:
            run_as_each_admin(partial(chaincode_lifecycle.set_desired_version, binary=chaincode_binary))
            monitor.start_processes(build_process_specs(network, {}))
        monitor.retry_step(partial(health.require_raft_leaders, admins[0]))
        monitor.run_concurrently(commit_definition, CHANNELS)
