"""Benchmark of the project commands and reports, on small and large inputs."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow.csv
import typer

from benchmarks.tables import print_table
from fedloom.experiments.sweeps.grid import plan_trials
from fedloom.experiments.sweeps.tables import write_tables
from fedloom.metrics.results import Result
from fedloom.report import write_report
from fedloom.report.sweep import write_sweep_report
from fedloom.tensors.weights import Array


def main(rows: Annotated[int, typer.Option(min=100, help="Of the large table.")] = 200_000) -> None:
    """Time `init`, `check`, `predict`, the reports, a sweep's start and `tokens create`."""
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        small, large = (
            _time_project_commands(directory / "small", 600),
            _time_project_commands(directory / "large", rows),
        )
        times = {f"`fedloom {name}`: 600 or {rows:,} rows of 21 columns": [small[name], large[name]] for name in small}
        result = Result.load(directory / "small/out")
        times["A report: 20 rounds of 10 clients, or 1,000 of 1,000"] = [
            _time_call(partial(write_report, _enlarge_result(result, *size), directory / "report.html"))
            for size in ((20, 10), (1000, 1000))
        ]
        times["A sweep's plan, tables and report: 10 or 2,000 trials of 50 rounds"] = [
            _time_call(partial(_write_sweep_outputs, _enlarge_result(result, 50, 10), settings, directory))
            for settings in (2, 400)
        ]
        (directory / "job.toml").write_text("rounds = 1")
        times["`fedloom sweep` of one round"] = [_time_fedloom(directory, "sweep job.toml --out out --over seed=1"), ""]
        (directory / "gateway.toml").write_text('identity = "admin"\nfolder = "."\nstore = "127.0.0.1:7052"')
        times["`fedloom tokens create`"] = [_time_fedloom(directory, "tokens create gateway.toml Ada"), ""]
    table_rows = ([operation, *seconds] for operation, seconds in times.items())
    print_table("Seconds. A command's include starting Python.", ["Work", "Small", "Large"], table_rows)


def _time_project_commands(directory: Path, rows: int) -> dict[str, str]:
    generator = np.random.default_rng(0)
    columns: dict[str, Array] = {f"level {n}": generator.normal(50, 10, rows).round(4) for n in range(10)}
    columns |= {f"count {n}": generator.integers(0, 200, rows) for n in range(5)}
    columns |= {f"kind {n}": generator.choice(["low", "usual", "high"], rows) for n in range(5)}
    directory.mkdir()
    pyarrow.csv.write_csv(pyarrow.table(columns | {"ill": columns["level 0"] > 50}), directory / "table.csv")
    times = {
        "init": _time_fedloom(directory, "init --table table.csv --label ill"),
        "check": _time_fedloom(directory, "check node.toml job.toml"),
    }
    _time_fedloom(directory, "simulate job.toml --out out --set rounds=1")
    return times | {
        "predict": _time_fedloom(directory, "predict out/exported.safetensors table.csv --model model:build")
    }


def _enlarge_result(result: Result, rounds: int, clients: int) -> Result:
    """Return `result` with its first round repeated `rounds` times and extended to `clients` clients."""
    names = list(map(str, range(clients)))
    wide = {
        "accepted": names[2:],
        "rejected": dict.fromkeys(names[:2], "it is an outlier"),
        "flags": {name: [int(name) % len(result.layers)] for name in names},
        "similarity": {name: 1 + int(name) / clients for name in names},
    }
    records = [result.rounds[0].model_copy(update=wide | {"round": round_number + 1}) for round_number in range(rounds)]
    return result.model_copy(update={"rounds": records})


def _write_sweep_outputs(result: Result, settings: int, directory: Path) -> None:
    trials = plan_trials(
        directory / "small/job.toml", directory, {"train.steps": range(1, settings + 1), "seed": range(5)}, {}
    )
    for trial in trials:
        trial.result = result
    write_tables(trials, directory)
    write_sweep_report(trials, directory / "report.html")


def _time_fedloom(directory: Path, line: str) -> str:
    command = [sys.executable, "-m", "fedloom_cli", *line.split()]
    return _time_call(partial(subprocess.run, command, cwd=directory, check=True, stdout=subprocess.DEVNULL))


def _time_call(operation: Callable[[], object]) -> str:
    start_time = time.perf_counter()
    operation()
    return f"{time.perf_counter() - start_time:.2f}"


if __name__ == "__main__":
    typer.run(main)
