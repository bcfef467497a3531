"""`fedloom gateway`, `fedloom tokens` and `fedloom jobs`: an organisation's gateway and its access tokens."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedloom.common.errors import JobError, UserError
from fedloom_cli import remote_jobs
from fedloom_cli.parameters import ConfigFileArgument

if TYPE_CHECKING:
    from fedloom_gateway.tokens import TokenStore

app = typer.Typer()
tokens_app = typer.Typer(
    help="Create, list and revoke a gateway's access tokens, on its own host.", no_args_is_help=True
)
app.add_typer(tokens_app, name="tokens")
app.add_typer(remote_jobs.app, name="jobs")


class Role(StrEnum):
    """The choices of `--role`."""

    viewer = "viewer"
    admin = "admin"


@app.command("gateway")
def serve_gateway(config_file: ConfigFileArgument) -> None:
    """Serve an organisation's REST API and dashboard."""
    from fedloom.service.entry_point import run_program
    from fedloom_gateway.service import run_gateway

    run_program(run_gateway, config_file)


@tokens_app.command("create")
def create_token(
    config_file: ConfigFileArgument,
    person: Annotated[
        str, typer.Argument(metavar="PERSON", help="The token holder's name, for the action log.", show_default=False)
    ],
    role: Role = Role.viewer,
    days: Annotated[float, typer.Option(help="The token's validity period, in days.")] = 30,
) -> None:
    """Create a token and print it. It cannot be shown again."""
    from fedloom_gateway.action_log import record_operator_action
    from fedloom_gateway.tokens import validate_person_name

    with record_operator_action(config_file, "create token", person := validate_person_name(person)) as log_entry:
        token, secret = _open_token_store(config_file).create_token(person, role.value, days)
        log_entry.detail = f"{token.id}, {token.role}, until {token.expires:%Y-%m-%d %H:%M} UTC"
    typer.echo(secret)


@tokens_app.command("list")
def list_tokens(config_file: ConfigFileArgument) -> None:
    """List every token, without its secret."""
    from fedloom_cli.printing import print_table

    store = _open_token_store(config_file)
    _synchronise_tokens(config_file, store)
    tokens = store.list_tokens()
    rows = [(token.id, token.person, token.role, f"{token.expires:%Y-%m-%d %H:%M}", token.state) for token in tokens]
    print_table(("Id", "Person", "Role", "Expires (UTC)", "State"), rows)
    if notice := store.get_restore_notice():
        typer.echo(notice, err=True)
    if any(token.state == "unverified" for token in tokens):
        typer.echo(
            "The database may have been restored. An unverified token is refused until the ledger is up.", err=True
        )


@tokens_app.command("revoke")
def revoke_tokens(
    config_file: ConfigFileArgument,
    selector: Annotated[
        str, typer.Argument(metavar="ID|PERSON", help="A token's id, or a person's name for all their tokens.")
    ],
) -> None:
    """Revoke a token, with immediate effect."""
    from fedloom_gateway.action_log import record_operator_action
    from fedloom_gateway.tokens import validate_person_name

    with record_operator_action(config_file, "revoke token", selector := validate_person_name(selector)) as log_entry:
        revoked_tokens = (store := _open_token_store(config_file)).revoke_tokens(selector)
        log_entry.detail = ", ".join(f"{token.id} of {token.person}" for token in revoked_tokens)
    typer.echo(f"Revoked {log_entry.detail}.")
    if error := _synchronise_tokens(config_file, store):
        typer.echo(f"The ledger's record of this is pending, and the gateway retries it. {error}", err=True)


def _open_token_store(config_file: Path) -> "TokenStore":
    from fedloom_gateway.config import GatewayConfig
    from fedloom_gateway.tokens import TokenStore

    config = GatewayConfig.from_file(config_file)
    return TokenStore(config.state_directory, config.identity)


def _synchronise_tokens(config_file: Path, store: "TokenStore") -> Exception | None:
    """Synchronise the revocations in `store` with the ledger, and return the error if that fails."""
    from fedloom.ledger.client import Client
    from fedloom.ledger.profile import Profile
    from fedloom_gateway.config import GatewayConfig
    from fedloom_gateway.token_sync import TokenSynchroniser

    try:
        with Client(Profile.load(GatewayConfig.from_file(config_file).identity)) as client:
            TokenSynchroniser(store, client).synchronise_revocations()
    except (JobError, UserError) as error:
        return error
    return None
