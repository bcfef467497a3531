"""`fedloom network`: installs Fabric, and starts, inspects, upgrades and stops a local network."""

import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedloom.common.errors import JobError
from fedloom_cli.parameters import ChaincodeSourceOption

if TYPE_CHECKING:
    from fedloom.network.processes import ProcessStatus

app = typer.Typer(help="Run a ledger on this machine: Hyperledger Fabric, or the embedded one.", no_args_is_help=True)

NetworkPathArgument = Annotated[
    Path, typer.Argument(metavar="NET", help="The network's directory.", show_default=False)
]


@app.command("install")
def install_fabric(
    archive: Annotated[
        Path | None, typer.Argument(help="A local release archive. By default it is downloaded.")
    ] = None,
) -> None:
    """Install the binaries of Fabric's official release for this user."""
    from fedloom.network import installer

    source = archive or installer.get_release_url()
    typer.echo(f"Installing Fabric from {source}")
    installation = installer.install_fabric(source)
    typer.echo(f"SHA-256 of the archive: {installation.sha256}\nInstalled in {installation.directory}")


@app.command("up")
def start_network(
    directory: NetworkPathArgument,
    embedded: Annotated[
        bool, typer.Option("--embedded", help="Use the embedded ledger, which needs no Fabric.")
    ] = False,
    containers: Annotated[
        bool, typer.Option("--containers", help="Run in the foreground, while Docker Compose runs peers and orderers.")
    ] = False,
) -> None:
    """Create or resume a network, and leave it running with each organisation's aggregator and gateway."""
    from fedloom import network

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    network.start_network(directory, embedded=embedded, detach=not containers, services=True, containers=containers)
    show_network_status(directory)
    if containers:
        wait_in_foreground(directory)


@app.command("upgrade")
def upgrade_network(directory: NetworkPathArgument, source: ChaincodeSourceOption = None) -> None:
    """Upgrade a running network to this release's chaincode. Running jobs continue."""
    from fedloom import network

    typer.echo(f"Chaincode {network.upgrade_network(directory, source)} is in force.")


@app.command("status")
def show_network_status(directory: NetworkPathArgument) -> None:
    """Show each organisation's gateway and peers, and the processes."""
    from fedloom.network import get_network_status

    status = get_network_status(directory)
    network = status.network
    state = "is running" if status.is_running else f"is not running. Start it with `{network.up_command}`"
    typer.echo(f"The {network.kind} network in {network.directory} {state}.\n")
    for organisation in network.organisations:
        peers = ", ".join(network.get_peer_addresses(organisation))
        typer.echo(f"{organisation}  gateway {network.get_gateway_url(organisation)}  peers {peers}")
    print_processes(status.processes)


@app.command("down")
def stop_network(directory: NetworkPathArgument) -> None:
    """Stop a network. Its ledger is kept."""
    from fedloom import network

    network.stop_network(directory)
    typer.echo(f"The network in {directory} is stopped, and its ledger is kept.")


def print_processes(processes: "Sequence[ProcessStatus]") -> None:
    """Print a table of each process's name, pid and restart count."""
    if processes:
        typer.echo(f"\n{'process':<18}{'id':>8}  restarts")
    for process in processes:
        typer.echo(f"{process.name:<18}{process.pid or 'down':>8}  {process.restart_count}")


def wait_in_foreground(directory: Path) -> None:
    """Block while the supervisor of `directory` runs, as a service manager expects. A signal stops all processes."""
    from fedloom.common.retry import poll_until
    from fedloom.network import processes

    directory = directory.resolve()
    try:
        poll_until(lambda: not processes.is_supervised(directory), interval_seconds=1)
    except KeyboardInterrupt:
        return
    finally:
        processes.stop_processes(directory)
    raise JobError(f"The supervisor has exited. See {processes.get_log_file(directory, processes.SUPERVISOR)}.")
