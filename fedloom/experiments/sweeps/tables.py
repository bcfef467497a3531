"""A sweep's CSV files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedloom.common.csv_export import encode_csv
from fedloom.common.files import write_atomically
from fedloom.common.formatting import format_setting
from fedloom.experiments.sweeps.grid import Trial
from fedloom.metrics.results import RoundResult

_METRIC_COLUMNS = ("accuracy", "backdoor_accuracy", "similarity_variance", "weight_divergence")
_COUNT_COLUMNS = ("accepted", "rejected", "missing")


def write_tables(trials: Sequence[Trial], output_directory: Path) -> None:
    """Write `results.csv`, with a row for each trial, and `rounds.csv`, with a row for each of their rounds."""
    task_metrics = sorted({name for trial in trials if trial.result for name in trial.result.rounds[-1].metrics})
    key_columns = ["cell", *trials[0].settings]
    value_columns = [*_METRIC_COLUMNS, *task_metrics, *_COUNT_COLUMNS, "seconds", "model_sha256"]
    trial_rows: list[list[Any]] = [[*key_columns, "status", "last_round", *value_columns, "error"]]
    round_rows: list[list[Any]] = [[*key_columns, "round", *value_columns]]
    for trial in trials:
        keys = [trial.name, *map(_format_value, trial.settings.values())]
        if trial.result:
            trial_rows.append([*keys, "finished", *_summarise_rounds(trial.result.rounds, task_metrics), None])
            round_rows += [[*keys, *_summarise_rounds([result], task_metrics)] for result in trial.result.rounds]
        else:
            blanks = [None] * (1 + len(value_columns))
            trial_rows.append([*keys, "failed" if trial.error else "unfinished", *blanks, str(trial.error or "")])
    write_atomically(output_directory / "results.csv", encode_csv(trial_rows))
    write_atomically(output_directory / "rounds.csv", encode_csv(round_rows))


def _summarise_rounds(rounds: Sequence[RoundResult], task_metrics: Sequence[str]) -> list[Any]:
    """Return the last round's number, metrics and digest, with the update counts and seconds summed over `rounds`."""
    last_round = rounds[-1]
    return [
        last_round.round,
        *(getattr(last_round, column) for column in _METRIC_COLUMNS),
        *map(last_round.metrics.get, task_metrics),
        *(sum(len(getattr(result, column)) for result in rounds) for column in _COUNT_COLUMNS),
        round(sum(result.seconds for result in rounds), 4),
        last_round.model_sha256,
    ]


def _format_value(value: Any) -> Any:
    return format_setting(value) if isinstance(value, bool | list | dict) else value
