"""The arguments and options that commands in several modules share."""

from pathlib import Path
from typing import Annotated

import typer

JobFileArgument = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.", show_default=False)]
ConfigFileArgument = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="The service's TOML file.", show_default=False)
]
OrganisationPathArgument = Annotated[Path, typer.Argument(metavar="HOME", help="The organisation's directory.")]
OverridesOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in train.epochs=2.")
]
ChaincodeSourceOption = Annotated[
    Path | None, typer.Option("--source", help="The directory of a Go module to use instead of the bundled chaincode.")
]
