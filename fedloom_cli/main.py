"""The entry point of the `fedloom` command. Commands import their dependencies when they run, so `--help` is fast."""

import io
import os
import signal
import sys

import typer

from fedloom.common.errors import JobError, UserError
from fedloom.common.files import PRIVATE_UMASK
from fedloom_cli import audit, budget, consortium, demo, gateway, jobs, network, project, services, sweep

app = typer.Typer(
    help="Federated learning for organisations that do not trust each other.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (demo, jobs, sweep, services, project, consortium, gateway, audit):
    app.add_typer(module.app)
app.add_typer(network.app, name="network")
app.add_typer(budget.app, name="budget")


def main() -> None:
    """Run the command in `sys.argv`. An expected error becomes one message and its exit code, with no traceback."""
    os.umask(PRIVATE_UMASK)  # For the files of libraries, and of the user's own code.
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # A shell starts a background command with SIGINT ignored.
        signal.signal(signal_number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="fedloom")
    except (UserError, JobError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(JobError.exit_code)
