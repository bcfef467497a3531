"""Logging of each round's metrics to TensorBoard event files."""

import secrets
import time
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Self

from fedloom.common import extras
from fedloom.common.errors import UserError
from fedloom.common.files import open_private_file
from fedloom.metrics.results import RoundResult

if TYPE_CHECKING:
    from fedloom.experiments.sweeps import Trial


class TensorBoard:
    """An `on_round` callback for `simulate`, `run` or `sweep`. Each trial of a sweep is a separate TensorBoard run.

    A round is on disk when the call returns, and no file stays open. Each `with` block writes new files.
    """

    def __init__(self, logdir: str | PathLike[str]) -> None:
        extras.require_library("tensorboard", "tensorboard", "Logging for TensorBoard")
        self._logdir = Path(logdir)
        self._event_files: dict[Path, Path] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._event_files.clear()

    def __call__(self, record: RoundResult, trial: "Trial | None" = None) -> None:
        """Append the scalars of `record` to the event file of `trial`, or to that of `logdir` without one."""
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

        now, directory = time.time(), self._logdir / (trial.name if trial else "")
        events = [Event(wall_time=now, step=record.round)]
        for tag, value in _collect_scalars(record).items():
            events[0].summary.value.add(tag=tag, simple_value=value)
        if directory not in self._event_files:
            self._event_files[directory] = directory / f"events.out.tfevents.{now:.6f}.{secrets.token_hex(4)}"
            events.insert(0, Event(wall_time=now, file_version="brain.Event:2"))
        try:
            with open_private_file(self._event_files[directory], "ab") as file:
                for event in events:
                    RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            raise UserError(f"Cannot write to {directory}: {error.strerror}. Choose another directory.") from error


def _collect_scalars(record: RoundResult) -> dict[str, float]:
    names = ("accuracy", "backdoor_accuracy", "similarity_variance", "weight_divergence", "seconds")
    scalars = {name: getattr(record, name) for name in names}
    scalars |= {f"metrics/{name}": value for name, value in record.metrics.items()}
    scalars |= {f"updates/{name}": len(getattr(record, name)) for name in ("accepted", "rejected", "missing")}
    scalars |= {
        f"accuracy_by_organisation/{name}": accuracy for name, accuracy in record.accuracy_by_organisation.items()
    }
    return {tag: value for tag, value in scalars.items() if value is not None}
