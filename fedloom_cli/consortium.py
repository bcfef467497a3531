"""`fedloom org`, `fedloom consortium`, `fedloom cert` and `fedloom doctor`: running a consortium on separate hosts."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedloom_cli import certificates
from fedloom_cli.certificates import load_organisation_directory
from fedloom_cli.network import print_processes, wait_in_foreground
from fedloom_cli.parameters import ChaincodeSourceOption, OrganisationPathArgument

if TYPE_CHECKING:
    from fedloom.network.membership_updates import VoteCount

app = typer.Typer()
organisation_app = typer.Typer(help="Set up and run one organisation on its own host.", no_args_is_help=True)
consortium_app = typer.Typer(help="Vote on the consortium's members and chaincode.", no_args_is_help=True)
app.add_typer(organisation_app, name="org")
app.add_typer(consortium_app, name="consortium")
app.add_typer(certificates.app, name="cert")

ConsortiumFileArgument = Annotated[
    Path, typer.Argument(metavar="CONSORTIUM", help="The TOML file of the organisations' names and addresses.")
]
VotesFileOption = Annotated[
    Path, typer.Option("--votes", help="The file that collects the admins' signatures. The first vote creates it.")
]


@organisation_app.command("init")
def initialise_organisation(
    directory: OrganisationPathArgument,
    consortium_file: ConsortiumFileArgument,
    name: Annotated[str, typer.Argument(help="Your organisation's name in CONSORTIUM.")],
) -> None:
    """Generate the organisation's keys, and the public bundle to send to the other members."""
    from fedloom.network import bootstrap, exchange
    from fedloom.network.bundles import OrganisationBundle

    bundle_file = bootstrap.initialise_organisation(directory, consortium_file, name)
    typer.echo(f"Send {bundle_file} to the other members. It contains no private key.")
    typer.echo(f"Its fingerprint: {exchange.read_model(OrganisationBundle, bundle_file).fingerprint}")


@organisation_app.command("found")
def found_consortium(
    directory: OrganisationPathArgument,
    consortium_file: ConsortiumFileArgument,
    bundles: Annotated[list[Path], typer.Argument(help="The other founders' bundle files.")],
) -> None:
    """Compute the consortium's genesis blocks (charter.json) from its founders' bundles."""
    from fedloom.network import bootstrap

    founders, genesis = bootstrap.found_consortium(load_organisation_directory(directory), consortium_file, bundles)
    for bundle in founders:
        typer.echo(f"{bundle.fingerprint}  {bundle.name} at {bundle.host}:{bundle.port}")
    _print_genesis_fingerprint(genesis.fingerprint, "every founder")


@organisation_app.command("join")
def join_consortium(
    directory: OrganisationPathArgument,
    genesis_file: Annotated[Path, typer.Argument(metavar="charter", help="charter.json, from any member's directory.")],
) -> None:
    """Install the genesis blocks of an existing consortium."""
    from fedloom.network import bootstrap

    genesis = bootstrap.join_consortium(load_organisation_directory(directory), genesis_file)
    _print_genesis_fingerprint(genesis.fingerprint, "every member")


@organisation_app.command("up")
def start_organisation(
    directory: OrganisationPathArgument,
    foreground: Annotated[
        bool, typer.Option("--foreground", help="Run in the foreground, and stop all processes on a signal.")
    ] = False,
) -> None:
    """Start peers, orderer, chaincode, aggregator and gateway under a supervisor, which restarts any that exits."""
    from fedloom.network import organisation_control

    organisation_control.start_organisation(load_organisation_directory(directory), detach=not foreground)
    show_organisation_status(directory)
    if foreground:
        wait_in_foreground(directory)


@organisation_app.command("status")
def show_organisation_status(
    directory: OrganisationPathArgument,
    wait: Annotated[bool, typer.Option("--wait", help="First wait until the organisation is ready.")] = False,
) -> None:
    """Show whether the organisation is ready, or what it waits for, and its processes."""
    from fedloom.network import organisation_control, service_specs

    organisation_directory = load_organisation_directory(directory)
    if wait:
        status = organisation_control.wait_until_ready(organisation_directory, typer.echo)
    else:
        status = organisation_control.get_organisation_status(organisation_directory)
    gateway_url = service_specs.read_gateway_url(organisation_directory)
    typer.echo(f"{organisation_directory.name}: {status.state}\ngateway {gateway_url}")
    print_processes(status.processes)


@organisation_app.command("down")
def stop_organisation(directory: OrganisationPathArgument) -> None:
    """Stop the organisation's processes. Its ledger is kept."""
    from fedloom.network import organisation_control

    organisation_directory = load_organisation_directory(directory)
    organisation_control.stop_organisation(organisation_directory)
    typer.echo(f"{organisation_directory.name} is stopped, and its ledger is kept.")


@consortium_app.command("add")
def add_organisation(
    directory: OrganisationPathArgument,
    bundle_file: Annotated[Path, typer.Argument(metavar="bundle", help="The new member's bundle file.")],
    votes_file: VotesFileOption,
) -> None:
    """Vote to add an organisation. The vote that completes a majority adds it."""
    from fedloom.network import exchange, membership_updates
    from fedloom.network.bundles import OrganisationBundle

    bundle = exchange.read_model(OrganisationBundle, bundle_file)
    typer.echo(f"{bundle.fingerprint}  {bundle.name} at {bundle.host}:{bundle.port}")
    vote_count = membership_updates.vote_to_add(load_organisation_directory(directory), bundle, votes_file)
    _print_vote_count(vote_count, votes_file, f"{bundle.name} is a member.")


@consortium_app.command("remove")
def remove_organisation(
    directory: OrganisationPathArgument,
    name: Annotated[str, typer.Argument(help="The name of the member to remove.")],
    votes_file: VotesFileOption,
) -> None:
    """Vote to remove an organisation. The vote that completes a majority removes it."""
    from fedloom.network import membership_updates

    vote_count = membership_updates.vote_to_remove(load_organisation_directory(directory), name, votes_file)
    _print_vote_count(vote_count, votes_file, f"{name} is no longer a member.")


@consortium_app.command("upgrade")
def upgrade_chaincode(directory: OrganisationPathArgument, source: ChaincodeSourceOption = None) -> None:
    """Vote for this release's chaincode. It takes effect once a majority has voted, and running jobs continue."""
    from fedloom.network import organisation_control

    version = organisation_control.upgrade_organisation(load_organisation_directory(directory), source)
    typer.echo(f"You vote for chaincode {version}. `fedloom org status` shows when it is in force.")


@app.command("doctor")
def run_diagnostics(
    directory: Annotated[
        Path | None,
        typer.Argument(metavar="DIRECTORY", help="The directory of an organisation, a local network or a node."),
    ] = None,
) -> None:
    """Check versions, ports, reachability, certificates and disk, and print a full member's firewall rules."""
    from fedloom.network import diagnostics

    results, firewall_rules = diagnostics.run_diagnostics(directory)
    for result in results:
        typer.echo(f"{'ok' if result.ok else 'FAULT':<6}{result.topic:<14}{result.text}")
    if firewall_rules:
        typer.echo("\n".join(["", "Firewall", *firewall_rules]))
    raise typer.Exit(0 if all(result.ok for result in results) else 1)


def _print_genesis_fingerprint(fingerprint: str, other_party: str) -> None:
    typer.echo(f"{fingerprint}  the genesis blocks (charter.json)")
    typer.echo(f"Before you start, check out of band (by telephone) that {other_party} has this fingerprint.")


def _print_vote_count(vote_count: "VoteCount", votes_file: Path, committed_message: str) -> None:
    if vote_count.missing_count:
        signers, missing_count = ", ".join(vote_count.signers), vote_count.missing_count
        typer.echo(f"Signed by {signers}; {missing_count} more must sign. Send {votes_file} to the next admin.")
    else:
        typer.echo(committed_message)
