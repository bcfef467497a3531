"""`fedloom simulate` and `fedloom run`: running a job on this machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fedloom
from fedloom_cli.parameters import JobFileArgument, OverridesOption

if TYPE_CHECKING:
    from fedloom_cli.display import TerminalProgress

app = typer.Typer()

OutputDirectoryOption = Annotated[
    Path, typer.Option("--out", metavar="OUT", help="The output directory for the model, results and report.")
]
TensorBoardOption = Annotated[bool, typer.Option("--tensorboard", help="Also write metrics to OUT/tensorboard.")]


@app.command("simulate")
def simulate_job(
    job_file: JobFileArgument,
    output_directory: OutputDirectoryOption,
    overrides: OverridesOption = None,
    worker_count: Annotated[
        int | None, typer.Option("--workers", min=1, help="The number of training processes. By default one per core.")
    ] = None,
    tensorboard: TensorBoardOption = False,
) -> None:
    """Run a job on this machine with no ledger. The same command resumes it."""
    with _prepare_job(job_file, overrides, output_directory, tensorboard) as (job, display):
        display.print_summary(fedloom.simulate(job, output_directory, workers=worker_count, progress=display))


@app.command("run")
def run_job(
    job_file: JobFileArgument,
    output_directory: OutputDirectoryOption,
    network_directory: Annotated[
        Path | None,
        typer.Option("--network", metavar="NET", help="A running network's directory. By default an embedded ledger."),
    ] = None,
    overrides: OverridesOption = None,
    tensorboard: TensorBoardOption = False,
) -> None:
    """Run a job on a ledger, hosting its nodes and aggregators on this machine. The same command resumes it."""
    with _prepare_job(job_file, overrides, output_directory, tensorboard) as (job, display):
        display.print_summary(fedloom.run(job, output_directory, network=network_directory, progress=display))


@contextmanager
def _prepare_job(
    job_file: Path, overrides: list[str] | None, output_directory: Path, tensorboard: bool
) -> Iterator[tuple["fedloom.Job", "TerminalProgress"]]:
    """Yield the job and its progress display. An invalid job is reported before any slow import."""
    from fedloom.job.loader import load_job, parse_changes

    job = load_job(job_file, parse_changes(overrides or ()))

    from fedloom.data.torchvision_files import prefetch_training_images
    from fedloom_cli.display import show_progress

    prefetch_training_images(job.data)
    with show_progress(job, output_directory, tensorboard) as display:
        yield job, display
