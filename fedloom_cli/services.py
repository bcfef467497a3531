"""`fedloom node` and `fedloom aggregator`: running one service in the foreground."""

from functools import partial
from typing import TYPE_CHECKING

import typer

from fedloom_cli.parameters import ConfigFileArgument

if TYPE_CHECKING:
    from fedloom.job.attack import AttackSettings
    from fedloom.training.adversary import Adversary

app = typer.Typer()


@app.command("node")
def run_node(config_file: ConfigFileArgument) -> None:
    """Run a member's nodes: follow the ledger, train on local data and submit updates."""
    from fedloom.service.entry_point import run_program
    from fedloom_node.service import run_service

    run_program(partial(run_service, adversary_factory=_create_adversary), config_file)


@app.command("aggregator")
def run_aggregator(config_file: ConfigFileArgument) -> None:
    """Run an organisation's aggregator: serve its store, validate updates, recompute each round and attest it."""
    from fedloom.service.entry_point import run_program
    from fedloom_aggregator.service import run_service

    run_program(partial(run_service, adversary_factory=_create_adversary), config_file)


def _create_adversary(attack: "AttackSettings") -> "Adversary":
    """Import the attack code only if the configuration sets `attack`, which a production service's never does."""
    from fedloom.experiments.attacks import create_adversary

    return create_adversary(attack)
