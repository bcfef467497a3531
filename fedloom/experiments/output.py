"""A job's output directory, which also holds its checkpoint. Another job's results are never overwritten."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedloom.aggregation import LATEST_RULES_VERSION, AggregationReport
from fedloom.common.errors import JobError, UserError
from fedloom.common.files import remove_partial_files, write_atomically
from fedloom.experiments.output_ownership import OUTPUT_FILES, WORK_DIRECTORY_NAME, find_job_difference, lock_directory
from fedloom.experiments.setup import Experiment
from fedloom.metrics.rejection_tracker import RejectionTracker
from fedloom.metrics.results import LedgerKind, Result, RoundResult
from fedloom.protocol.job_spec import get_public_name
from fedloom.report import write_report
from fedloom.tensors import weights
from fedloom.training import model_export

_EMBEDDED_LEDGER_NOTE = "This job ran on the embedded ledger, where one operator held every organisation's keys."
_MAX_CHECKPOINT_TIME_FRACTION = 0.02
"""Limits how often checkpoints are saved. After a crash, the rounds since the last one are recomputed exactly."""


class JobOutput:
    """The results and current model of a running job, and their files in `directory`."""

    def __init__(self, directory: Path, result: Result, model: bytes, experiment: Experiment) -> None:
        self.directory, self.result, self.model_content, self._experiment = directory, result, model, experiment
        self._rejection_tracker = RejectionTracker.from_rounds(result.rounds)
        self.work_directory = directory / WORK_DIRECTORY_NAME
        self.last_report: AggregationReport | None = None
        """The last round's report, which carries the defence's state."""
        self._next_checkpoint_time = 0.0

    def add_round(self, round_result: RoundResult, model: bytes, report: AggregationReport) -> None:
        """Record a final round and its model, and save a checkpoint if one is due."""
        rounds = [*self.result.rounds, round_result]
        self._rejection_tracker.record_round(round_result.round, round_result.accepted, round_result.rejected)
        changes = {
            "rounds": rounds,
            "model_sha256": round_result.model_sha256,
            "flagged": dict(self._rejection_tracker.flagged),
        }
        result = self.result.model_copy(update=changes)
        # One statement, so that a KeyboardInterrupt cannot leave the three from different rounds.
        self.result, self.model_content, self.last_report = result, model, report
        if time.monotonic() >= self._next_checkpoint_time:
            self.save_checkpoint()

    def save_checkpoint(self) -> None:
        """Write the model, the last report and `result.json`, and then delete the earlier checkpoints."""
        start_time = time.monotonic()
        checkpoint = self._get_checkpoint_directory()
        write_atomically(checkpoint / "model.safetensors", self.model_content)
        if self.last_report:
            write_atomically(checkpoint / "verdicts.json", self.last_report.to_bytes())
        self._write_result()
        for stale_checkpoint in set(self.work_directory.glob("round-*")) - {checkpoint}:
            shutil.rmtree(stale_checkpoint)
        self._next_checkpoint_time = start_time + (time.monotonic() - start_time) / _MAX_CHECKPOINT_TIME_FRACTION

    def finish_job(self, termination_reason: str) -> Result:
        """Write the final files, delete the work directory, and return the result."""
        finished = Result.model_validate({**dict(self.result), "ending": termination_reason})
        write_atomically(self.directory / "model.safetensors", self.model_content)
        name, schema = get_public_name(self._experiment.job.model.name), self._experiment.schema
        write_atomically(
            self.directory / model_export.FILE_NAME, model_export.export_model(name, schema, self.model_content)
        )
        write_report(finished, self.directory / "report.html")
        self.result = finished
        self._write_result()
        shutil.rmtree(self.work_directory, ignore_errors=True)
        return finished

    def restore_checkpoint(self) -> None:
        """Load the model and the last report that belong to the rounds in `result`."""
        directory = self.directory if self.result.ending else self._get_checkpoint_directory()
        try:
            self.model_content = (directory / "model.safetensors").read_bytes()
            if self.result.rounds and not self.result.ending:
                self.last_report = AggregationReport.from_bytes((directory / "verdicts.json").read_bytes())
            if weights.compute_digest(self.model_content) != self.result.model_sha256:
                raise ValueError("the model's digest differs from model_sha256 in result.json")
        except (OSError, ValueError) as error:
            raise JobError(f"{directory} is damaged ({error}). Restore it, or use another --out.") from error

    def _get_checkpoint_directory(self) -> Path:
        return self.work_directory / f"round-{len(self.result.rounds)}"

    def _write_result(self) -> None:
        write_atomically(self.directory / "result.json", self.result.model_dump_json(indent=1) + "\n")


@contextmanager
def open_output(output_directory: Path, experiment: Experiment, ledger: LedgerKind) -> Iterator[JobOutput]:
    """Lock `output_directory` and resume the experiment from it. Save a checkpoint if the block ends early."""
    with lock_directory(output_directory):
        output = _resume_or_create_output(output_directory, experiment, ledger)
        try:
            yield output
        finally:
            if output.result.ending is None:
                output.save_checkpoint()


def _resume_or_create_output(directory: Path, experiment: Experiment, ledger: LedgerKind) -> JobOutput:
    initial_model = weights.to_bytes(experiment.initial_weights)
    new_result = Result(
        job=experiment.job.model_dump(mode="json"),
        ledger=ledger,
        rules_version=LATEST_RULES_VERSION,
        model_sha256=weights.compute_digest(initial_model),
        inputs_sha256=experiment.compute_inputs_digest(),
        device=experiment.torch_model.device.type,
        layers=list(experiment.torch_model.layout.parameters),
        organisations={name: list(map(str, indices)) for name, indices in experiment.client_indices.items()},
        classes=list(experiment.schema.class_labels) if experiment.schema.class_count > 1 else [],
        notes=[_EMBEDDED_LEDGER_NOTE] if ledger == "embedded" else [],
    )
    if not (directory / "result.json").exists():
        for name in (*OUTPUT_FILES, "results.csv"):
            if (directory / name).exists():
                raise UserError(f"{directory} already holds a {name} that is not this job's. Choose another --out.")
        output = JobOutput(directory, new_result, initial_model, experiment)
        shutil.rmtree(output.work_directory, ignore_errors=True)
        return output

    output = JobOutput(directory, Result.load(directory), initial_model, experiment)
    if difference := _find_result_difference(output.result, new_result):
        if output.result.rounds or output.result.ending:
            raise UserError(f"{directory} holds another job's results: {difference}. Choose another --out.")
        shutil.rmtree(output.work_directory, ignore_errors=True)
        return JobOutput(directory, new_result, initial_model, experiment)
    if not (output.result.rounds or output.result.ending or output.result.ledger_job):
        output.result.rules_version = LATEST_RULES_VERSION  # Nothing has run under the stored version.
    remove_partial_files(directory)
    output.restore_checkpoint()
    return output


def _find_result_difference(stored: Result, expected: Result) -> str | None:
    if difference := find_job_difference(stored.job, expected.job):
        return difference
    if stored.ledger != expected.ledger:
        return f"their ledger is {stored.ledger}, not {expected.ledger}"
    return "its data or its starting model differs" if stored.inputs_sha256 != expected.inputs_sha256 else None
