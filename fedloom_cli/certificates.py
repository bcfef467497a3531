"""`fedloom cert`: a node requests a certificate, and its organisation issues, renews and revokes it."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedloom.common.files import write_atomically
from fedloom_cli.parameters import OrganisationPathArgument

if TYPE_CHECKING:
    from fedloom.network.enrolment import Grant
    from fedloom.network.organisation_layout import OrganisationDirectory

app = typer.Typer(help="Request, issue, renew and revoke nodes' certificates.", no_args_is_help=True)

NodePathArgument = Annotated[Path, typer.Argument(metavar="NODE", help="The node's directory, which holds its keys.")]
NodeNameArgument = Annotated[str, typer.Argument(help="The node's name.")]
GrantFileOption = Annotated[Path, typer.Option("--out", help="The grant file to write. It is public.")]
DaysOption = Annotated[int, typer.Option("--days", help="The certificate's validity period, in days.")]


@app.command("request")
def request_certificate(directory: NodePathArgument, name: NodeNameArgument) -> None:
    """On the node: generate its keys, and a request to send to its organisation."""
    from fedloom.network import enrolment

    request = enrolment.create_request(directory, name)
    request_file = directory / f"{name}.request.pem"
    write_atomically(request_file, request)
    typer.echo(f"Send {request_file} to your organisation. It contains no private key.")
    typer.echo(f"Its fingerprint: {enrolment.compute_request_fingerprint(request)}")


@app.command("issue")
def issue_certificate(
    directory: OrganisationPathArgument,
    request_file: Annotated[Path, typer.Argument(metavar="REQUEST")],
    grant_file: GrantFileOption,
    days: DaysOption = 365,
) -> None:
    """At the organisation: issue a certificate for a node's request."""
    from fedloom.network import enrolment, exchange, node_certificates

    organisation_directory, request = load_organisation_directory(directory), exchange.read_text(request_file)
    with _log_operator_action(organisation_directory, "issue", enrolment.parse_request(request)[0]):
        grant = node_certificates.issue_certificate(organisation_directory, request, days)
    typer.echo(f"The request's fingerprint: {enrolment.compute_request_fingerprint(request)}")
    _write_grant(grant, grant_file)


@app.command("accept")
def accept_grant(directory: NodePathArgument, grant_file: Annotated[Path, typer.Argument(metavar="GRANT")]) -> None:
    """On the node: install a new or renewed certificate. A running node uses it after a restart."""
    from fedloom.network import enrolment, exchange

    grant = exchange.read_model(enrolment.Grant, grant_file)
    enrolment.accept_grant(directory, grant)
    connection = grant.connection
    typer.echo(f"{connection.name} is a node of {connection.organisation}, whose store is at {grant.store}.")


@app.command("renew")
def renew_certificate(
    directory: OrganisationPathArgument, name: NodeNameArgument, grant_file: GrantFileOption, days: DaysOption = 365
) -> None:
    """At the organisation: issue a new certificate for a node's existing keys."""
    from fedloom.network import node_certificates

    organisation_directory = load_organisation_directory(directory)
    with _log_operator_action(organisation_directory, "renew", name):
        grant = node_certificates.renew_certificate(organisation_directory, name, days)
    _write_grant(grant, grant_file)


@app.command("revoke")
def revoke_certificate(directory: OrganisationPathArgument, name: NodeNameArgument) -> None:
    """At the organisation: revoke a node's certificates, so that the ledger and the stores reject it.

    While the ledger is down, the revocation is pending: the exit status is 1, and it is retried automatically.
    """
    from fedloom.network import node_certificates

    organisation_directory = load_organisation_directory(directory)
    with _log_operator_action(organisation_directory, "revoke", name):
        failed_peers = node_certificates.revoke_certificate(organisation_directory, name)
    typer.echo(f"{name} is revoked.")
    if failed_peers:
        typer.echo(f"An event stream that it has open at {', '.join(failed_peers)} ends when that peer is restarted.")


@app.command("list")
def list_certificates(directory: OrganisationPathArgument) -> None:
    """At the organisation: list its nodes' certificates."""
    from fedloom.network import node_certificates

    listing = node_certificates.list_certificates(load_organisation_directory(directory))
    for node in listing.certificates:
        details = f"until {node.expires:%F}  serial {node.serial}" if node.expires else "not in the local register"
        typer.echo(f"{node.name:<24} {node.state:<8} {details}")
    if any(node.state == "pending" for node in listing.certificates):
        typer.echo("A pending revocation is not on the ledger yet. It is retried automatically.", err=True)
    if not listing.is_from_ledger:
        typer.echo("The ledger is unreachable. This is the local register, which may be out of date.", err=True)


def load_organisation_directory(path: Path) -> "OrganisationDirectory":
    """Call `OrganisationDirectory.from_path`, importing it only now."""
    from fedloom.network.organisation_layout import OrganisationDirectory

    return OrganisationDirectory.from_path(path)


def _log_operator_action(
    organisation_directory: "OrganisationDirectory", action: str, node_name: str
) -> AbstractContextManager[object]:
    from fedloom_gateway.action_log import record_operator_action

    config_file = organisation_directory.path / "gateway/gateway.toml"
    return record_operator_action(config_file, f"{action} certificate", node_name)


def _write_grant(grant: "Grant", grant_file: Path) -> None:
    write_atomically(grant_file, grant.model_dump_json(indent=2))
    typer.echo(f"Send {grant_file} to {grant.connection.name}, for `fedloom cert accept`.")
