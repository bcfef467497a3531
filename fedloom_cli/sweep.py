"""`fedloom sweep`: simulates a job over a grid of settings."""

from pathlib import Path
from typing import Annotated

import typer

from fedloom_cli.parameters import JobFileArgument, OverridesOption

app = typer.Typer()


@app.command("sweep")
def run_sweep(
    job_file: JobFileArgument,
    output_directory: Annotated[
        Path, typer.Option("--out", help="The output directory for the trials, results.csv and report.html.")
    ],
    axes: Annotated[
        list[str], typer.Option("--over", metavar="KEY=V,V", help="A key and its values. Repeat it for a grid.")
    ],
    overrides: OverridesOption = None,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A Ray cluster to use instead of this machine.")
    ] = None,
    worker_count: Annotated[
        int | None,
        typer.Option("--workers", min=1, help="The maximum number of concurrent trials. By default one per core."),
    ] = None,
    trials_per_gpu: Annotated[
        int, typer.Option("--cells-per-gpu", min=1, max=100, help="The number of trials that share a GPU.")
    ] = 4,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Log each round to OUT/tensorboard.")] = False,
) -> None:
    """Simulate a job for every combination of the given settings. The same command resumes it."""
    from fedloom.common.errors import JobError, UserError
    from fedloom.experiments import sweeps
    from fedloom.experiments.sweeps.grid import parse_axes
    from fedloom.experiments.sweeps.progress import SweepDisplay
    from fedloom.job.loader import parse_changes
    from fedloom.tensorboard import TensorBoard

    with SweepDisplay(TensorBoard(output_directory / "tensorboard") if tensorboard else None) as display:
        trials = sweeps.sweep(
            job_file,
            output_directory,
            parse_axes(axes),
            changes=parse_changes(overrides or ()),
            address=address,
            workers=worker_count,
            cells_per_gpu=trials_per_gpu,
            on_start=display.on_start,
            on_round=display.on_round,
            on_cell=display.on_trial_end,
        )
    errors = [trial.error for trial in trials if trial.error]
    if len(errors) == len(trials) and all(isinstance(error, UserError) for error in errors):
        raise errors[0]
    typer.echo(f"Figures: {output_directory / 'report.html'}\nTable:   {output_directory / 'results.csv'}")
    if errors:
        raise JobError(f"{len(errors)} of {len(trials)} trials failed. Fix the cause, and run the sweep again.")
