"""Run a study of attacks and defences, and print its table. Finished trials are kept, so the command resumes."""

import argparse
import hashlib
import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

import fedloom
from benchmarks.defence_studies import BASE_SETTINGS, DATASET_SETTINGS, PRETRAINING_SETTINGS, STUDIES, StudyTrial
from benchmarks.tables import print_table
from fedloom.common.files import get_bundled_directory
from fedloom.metrics.results import Result

_AVERAGED_ROUNDS, _AVERAGED_NO_ATTACK_ROUNDS = 4, 10


@dataclass(frozen=True)
class SeededTrial:
    """A study's trial on one dataset, model and seed."""

    dataset: str
    model: str | None
    seed: int
    trial: StudyTrial
    network: Path | None = None

    @property
    def changes(self) -> dict[str, Any]:
        """The overrides of the dataset's job file."""
        model = {"model.name": self.model} if self.model else {}
        return {
            **BASE_SETTINGS,
            **DATASET_SETTINGS.get(self.dataset, {}),
            **model,
            "seed": self.seed,
            **self.trial.changes,
        }

    def get_directory(self, output_directory: Path) -> Path:
        """Return the trial's directory, which is named after a digest of its settings."""
        changes = hashlib.sha256(json.dumps(self.changes, sort_keys=True).encode()).hexdigest()[:12]
        return output_directory / f"{self.dataset}-{changes}{'-network' if self.network else ''}"

    def run_job(self, data: Path, output_directory: Path, workers: int | None) -> None:
        """Run the trial unless it has finished, after pretraining its initial model if it needs one."""
        local = {"data.path": str(data)}
        if not self.trial.from_scratch:
            split = {key: value for key, value in self.trial.changes.items() if key.startswith("data.")}
            clean = {
                **split,
                "rounds": 10,
                "defence.name": "none",
                "attack": None,
                **PRETRAINING_SETTINGS.get(self.dataset, {}),
            }
            start = replace(self, trial=StudyTrial("", "", clean, from_scratch=True), network=None)
            start.run_job(data, output_directory, workers)
            local["model.start"] = str(start.get_directory(output_directory) / "model.safetensors")
        output_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.get_directory(output_directory).with_suffix(".lock")):
            if self.load_result(output_directory):
                return
            job = fedloom.load_job(
                get_bundled_directory("jobs") / "backdoor" / f"{self.dataset}.toml", self.changes | local
            )
            if self.network:
                fedloom.run(job, self.get_directory(output_directory), network=self.network)
            else:
                fedloom.simulate(job, self.get_directory(output_directory), workers=workers)

    def load_result(self, output_directory: Path) -> Result | None:
        """Return the trial's result, or None if it has not finished."""
        stored = (
            Result.load(self.get_directory(output_directory))
            if (self.get_directory(output_directory) / "result.json").exists()
            else None
        )
        return stored if stored and stored.ending else None


def print_results(runs: Sequence[SeededTrial], output_directory: Path) -> None:
    """Print the table of the finished trials."""
    table: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if result := run.load_result(output_directory):
            table[run.trial.row][run.trial.column].append(result)
    columns = list(dict.fromkeys(column for trials in table.values() for column in trials))
    print_table(
        "Percent, as means over seeds.",
        ["", *columns],
        [[row, *(_format_entry(trials[column]) for column in columns)] for row, trials in table.items()],
    )


def _format_entry(results: Sequence[Result]) -> str:
    """Format backdoor / main accuracy over the last rounds, or in the round of a single-shot attack."""
    if not results:
        return ""
    if not (attack := results[0].job["attack"]):
        return _format_no_attack_entry(results)
    attack_round = attack["start_round"] if attack["name"] == "single-shot" else None
    averaged_rounds = slice(attack_round - 1, attack_round) if attack_round else slice(-_AVERAGED_ROUNDS, None)
    rounds = [record for result in results for record in result.rounds[averaged_rounds]]
    backdoor = statistics.fmean(record.backdoor_accuracy or 0 for record in rounds)
    return f"{100 * backdoor:.1f} / {100 * statistics.fmean(record.accuracy or 0 for record in rounds):.1f}"


def _format_no_attack_entry(results: Sequence[Result]) -> str:
    """Format the main accuracy, the fraction of rejected updates, and the most rejections of any one client."""
    main = statistics.fmean(r.accuracy or 0 for result in results for r in result.rounds[-_AVERAGED_NO_ATTACK_ROUNDS:])
    rejection_counts = Counter(
        (run, client_index) for run, result in enumerate(results) for r in result.rounds for client_index in r.rejected
    )
    update_count = rejection_counts.total() + sum(len(r.accepted) for result in results for r in result.rounds)
    return (
        f"{100 * main:.1f} ({rejection_counts.total() / update_count:.1%}, {max(rejection_counts.values(), default=0)})"
    )


def main() -> None:
    """Run the selected trials of a study, and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument(
        "dataset", choices=[path.stem for path in (get_bundled_directory("jobs") / "backdoor").glob("*.toml")]
    )
    parser.add_argument("--data", type=Path, required=True, help="the dataset's directory or file")
    parser.add_argument("--out", type=Path, default=Path("out/defences"))
    parser.add_argument("--model", help="another model than the paper's, such as mlp")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--rows", type=re.compile, default=".*", help="a regular expression for the rows to run")
    parser.add_argument("--columns", type=re.compile, default=".*", help="and one for the columns")
    parser.add_argument("--workers", type=int, help="the most training processes")
    parser.add_argument("--network", type=Path, help="a running network's directory, to use in place of simulation")
    options = parser.parse_args()
    trials = [
        trial
        for trial in STUDIES[options.study](options.dataset)
        if options.rows.fullmatch(trial.row) and options.columns.fullmatch(trial.column)
    ]
    runs = [
        SeededTrial(options.dataset, options.model, seed, trial, options.network)
        for seed in options.seeds
        for trial in trials
    ]
    for number, run in enumerate(runs, 1):
        print(f"{number} of {len(runs)}: {run.trial.row}; {run.trial.column}; seed {run.seed}", flush=True)
        run.run_job(options.data, options.out, options.workers)
    print_results(runs, options.out)


if __name__ == "__main__":
    main()
