"""`fedloom init`, `fedloom check` and `fedloom predict`: a user's own data and model."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedloom.common.errors import UserError
from fedloom.common.files import write_atomically
from fedloom.common.formatting import replace_unprintable

app = typer.Typer()


@app.command("init")
def initialise_project(
    directory: Annotated[Path, typer.Argument(metavar="DIRECTORY", help="The project's directory.")] = Path(),
    table: Annotated[Path | None, typer.Option(metavar="FILE", help="Your CSV or Parquet file.")] = None,
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column to predict.")] = None,
    columns: Annotated[str, typer.Option(metavar="A,B,C", help="The column names, if the table has no header.")] = "",
) -> None:
    """Create a working project to edit: a job file, a model and a node's configuration."""
    from fedloom.project.scaffold import create_project

    column_names = [name.strip() for name in columns.split(",")] if columns else []
    for line in create_project(directory, table, label, column_names):
        print(line)
    next_commands = [
        *([] if directory == Path() else [f"cd {shlex.quote(str(directory))}"]),
        "fedloom check node.toml job.toml",
        "fedloom simulate job.toml --out results",
        "fedloom predict results/exported.safetensors TABLE --model model:build",
    ]
    print("Review the schema in job.toml. Then:", *next_commands, sep="\n  ")


@app.command("check")
def check_config(
    config_file: Annotated[Path, typer.Argument(metavar="CONFIG", help="A node's or an aggregator's TOML file.")],
    job: Annotated[str, typer.Argument(metavar="JOB", help="A job file, or the name of a job on the ledger.")],
) -> None:
    """Check your data and model against a job before approving it. Nothing is sent."""
    from fedloom.project.preflight import check_job

    for line in check_job(config_file, job):
        print(replace_unprintable(line), flush=True)
    print(f"{config_file} is ready for this job.")


@app.command("predict")
def predict_samples(
    model_file: Annotated[Path, typer.Argument(metavar="EXPORTED", help="A job's exported.safetensors.")],
    samples: Annotated[Path, typer.Argument(metavar="SAMPLES", help="A table, images, text or safetensors.")],
    model: Annotated[str | None, typer.Option(metavar="MODULE:FUNCTION", help="The code of your own model.")] = None,
    output_file: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="A new CSV file. By default standard output.")
    ] = None,
) -> None:
    """Run a trained model on new samples."""
    import fedloom
    from fedloom.common.csv_export import encode_csv

    if output_file and output_file.exists():
        raise UserError(f"{output_file} exists already, and is not overwritten. Choose another --out.")
    rows = fedloom.predict(model_file, samples, model=model)
    content = encode_csv([*map(list, rows[:1]), *(list(row.values()) for row in rows)])
    if output_file:
        write_atomically(output_file, content)
    else:
        typer.echo(content, nl=False)
