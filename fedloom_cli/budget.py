"""`fedloom budget`: a node's privacy account."""

import typer

from fedloom_cli.parameters import ConfigFileArgument

app = typer.Typer(help="Manage a node's differential-privacy account.", no_args_is_help=True)


@app.command("init")
def init_accounts(config_file: ConfigFileArgument) -> None:
    """Create the privacy accounts that a node's configuration names. An existing one is kept, and its ε is printed."""
    from fedloom.service.node_budget import create_accounts

    for line in create_accounts(config_file):
        typer.echo(line)
