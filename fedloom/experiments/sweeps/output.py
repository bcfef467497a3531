"""A sweep's output directory: finding the trials that it already holds, and checking that they are this job's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedloom.common.config import validate_settings
from fedloom.common.errors import UserError
from fedloom.common.files import PRIVATE_FILE_MODE, remove_partial_files
from fedloom.experiments.output_ownership import OUTPUT_FILES, find_job_difference, lock_directory
from fedloom.experiments.sweeps.grid import Trial
from fedloom.job import Job
from fedloom.job.loader import load_job
from fedloom.metrics.results import Result

_MARKER_FILE_NAME = ".sweep"


@contextmanager
def claim_output_directory(output_directory: Path, trials: Sequence[Trial]) -> Iterator[None]:
    """Lock `output_directory` for this sweep, and set the `result` of each trial that is already finished there."""
    with lock_directory(output_directory):
        marker = output_directory / _MARKER_FILE_NAME
        replaceable_names = ("report.html", "results.csv", "rounds.csv") if marker.exists() else ()
        for name in (*OUTPUT_FILES, "results.csv", "rounds.csv"):
            if name not in replaceable_names and (output_directory / name).exists():
                raise UserError(
                    f"{output_directory} already holds a {name} that is not a sweep's. Choose another --out."
                )
        _match_stored_trials(output_directory, trials)
        marker.touch(PRIVATE_FILE_MODE)
        remove_partial_files(output_directory)
        yield


def _match_stored_trials(output_directory: Path, trials: Sequence[Trial]) -> None:
    trials_by_directory = {trial.directory: trial for trial in trials}
    unstarted_by_job = {trial.job.model_dump_json(): trial for trial in trials if not trial.directory.exists()}
    for directory in sorted(path.parent for path in output_directory.glob("*/result.json")):
        result = Result.load(directory)
        if not result.rounds:
            continue
        job = validate_settings(Job, result.job, str(directory))
        # A trial from before a key was added to the grid keeps its shorter directory name.
        trial = trials_by_directory.get(directory) or unstarted_by_job.pop(job.model_dump_json(), None)
        stored, expected = (job, trial.job) if trial else (load_job(job, trials[0].settings), trials[0].job)
        if difference := find_job_difference(stored.model_dump(mode="json"), expected.model_dump(mode="json")):
            raise UserError(f"{directory} holds another job's results: {difference}. Choose another --out.")
        if trial:
            trial.directory = directory
            has_all_files = all((directory / name).is_file() for name in OUTPUT_FILES)
            is_complete = result.ending and result.ledger == "none" and has_all_files
            trial.result = result if is_complete and not any(map(_reads_user_files, (job, trial.job))) else None


def _reads_user_files(job: Job) -> bool:
    """Return whether the job's inputs may have changed. If so, a worker checks their digest before a result is kept."""
    return bool(job.data.path or job.data.files or job.model.start or job.plugin_references)
