"""The Ray task that runs one trial."""

import queue
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import fedloom
from fedloom.common.errors import JobError, UserError
from fedloom.common.files import write_atomically
from fedloom.common.plugins import describe_exception
from fedloom.experiments.output_ownership import OUTPUT_FILES
from fedloom.job import Job
from fedloom.metrics.results import RoundResult


@dataclass(frozen=True)
class TrialOutcome:
    """A trial's last event."""

    files: dict[str, bytes] = field(default_factory=dict)
    """The output files by name, if the worker is remote and cannot write them itself."""
    error: UserError | JobError | None = None


def run_trial(job: Job, directory: Path, files: Mapping[str, bytes] | None) -> Iterator[RoundResult | TrialOutcome]:
    """Simulate `job`, and yield each round and then the outcome.

    A remote worker cannot access `directory`, and gets a copy of its `files`. A local worker gets None.
    """
    events: queue.SimpleQueue[RoundResult | TrialOutcome] = queue.SimpleQueue()

    def simulate_job(output_directory: Path) -> None:
        fedloom.simulate(job, output_directory, on_round=events.put, workers=1)

    def produce_events() -> None:
        try:
            if files is None:
                simulate_job(directory)
            events.put(TrialOutcome({} if files is None else _run_on_copy(simulate_job, directory, files)))
        except (UserError, JobError) as error:
            events.put(TrialOutcome(error=error))
        except BaseException as error:
            message = describe_exception(error) if isinstance(error, Exception) else repr(error)
            events.put(TrialOutcome(error=JobError(message)))

    threading.Thread(target=produce_events, daemon=True).start()
    while isinstance(event := events.get(), RoundResult):
        yield event
    yield event


def _run_on_copy(simulate_job: Callable[[Path], None], directory: Path, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Simulate in a temporary directory that starts with `files`, and return its output. Errors name `directory`."""
    with tempfile.TemporaryDirectory(prefix="fedloom-trial-") as temporary_directory:
        for name, content in files.items():
            write_atomically(Path(temporary_directory, name), content)
        try:
            simulate_job(Path(temporary_directory))
        except (UserError, JobError) as error:
            raise type(error)(str(error).replace(temporary_directory, str(directory))) from None
        return {name: Path(temporary_directory, name).read_bytes() for name in OUTPUT_FILES}
