"""Submitting trials to Ray, and collecting their rounds and results."""

import math
import shutil
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from fedloom.common.errors import JobError
from fedloom.common.files import write_atomically
from fedloom.experiments.output_ownership import OUTPUT_FILES, WORK_DIRECTORY_NAME
from fedloom.experiments.sweeps.grid import Trial
from fedloom.experiments.sweeps.worker import TrialOutcome, run_trial
from fedloom.job import Job
from fedloom.job.loader import load_job
from fedloom.metrics.results import Result, RoundResult


def run_trials(
    trials: Sequence[Trial], *, remote: bool, workers: int | None, trials_per_gpu: int
) -> Iterator[tuple[Trial, RoundResult | None]]:
    """Run `trials`. Yield each round of each trial, and None for a trial once its `result` or `error` is set.

    `remote` means that the workers share no file system with this process, so each trial's files are copied.
    """
    task = ray.remote(num_cpus=1, max_retries=0)(run_trial)
    pending, running = deque(trials), dict[Any, Trial]()
    while pending or running:
        if pending and len(running) < (workers or math.inf):
            resources = ray.cluster_resources()
            while pending and len(running) < (workers or max(1, resources.get("CPU", 0))):
                trial = pending.popleft()
                gpu_fraction = compute_gpu_fraction(trial.job, resources, trials_per_gpu)
                job = _resolve_data_path(trial.job) if remote else trial.job
                files = _read_trial_files(trial.directory) if remote else None
                running[task.options(num_gpus=gpu_fraction).remote(job, trial.directory.absolute(), files)] = trial
        [event_stream], _ = ray.wait(list(running))
        trial = running.pop(event_stream)
        if isinstance(event := _receive_event(event_stream), TrialOutcome):
            _finish_trial(trial, event)
            yield trial, None
        else:
            running[event_stream] = trial
            yield trial, event


def compute_gpu_fraction(job: Job, resources: Mapping[str, float], trials_per_gpu: int) -> float:
    """Return a trial's GPU request. Ray counts in ten-thousandths, so round down for `trials_per_gpu` to fit."""
    return 10_000 // trials_per_gpu / 10_000 if resources.get("GPU") and job.device in ("auto", "cuda") else 0


def _receive_event(event_stream: Any) -> RoundResult | TrialOutcome:
    try:
        event: RoundResult | TrialOutcome = ray.get(next(event_stream))
    except ray.exceptions.WorkerCrashedError:
        return TrialOutcome(error=JobError("Its process died, most likely for lack of memory. Use fewer --workers."))
    except ray.exceptions.RayError as error:
        return TrialOutcome(error=JobError(f"Its Ray task failed: {' '.join(str(error).split()):.400}"))
    return event


def _finish_trial(trial: Trial, outcome: TrialOutcome) -> None:
    if outcome.files:
        for name in OUTPUT_FILES:
            write_atomically(trial.directory / name, outcome.files[name])
        shutil.rmtree(trial.directory / WORK_DIRECTORY_NAME, ignore_errors=True)
    trial.result, trial.error = None if outcome.error else Result.load(trial.directory), outcome.error


def _resolve_data_path(job: Job) -> Job:
    absolute_path = Path(job.data.path or "").expanduser().absolute()
    return load_job(job, {"data.path": str(absolute_path)}) if job.data.path or job.data.files else job


def _read_trial_files(directory: Path) -> dict[str, bytes]:
    paths = [*(directory / name for name in OUTPUT_FILES), *directory.glob(f"{WORK_DIRECTORY_NAME}/**/*")]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths if path.is_file()}
