"""The file that records a node's privacy loss over all its jobs. It is created explicitly, never on first use."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, ConfigDict, ValidationError

from fedloom.common.errors import UserError
from fedloom.common.files import PRIVATE_FILE_MODE, create_private_directory, write_atomically
from fedloom.job.fields import Count, Index, Positive, UnitInterval

StepCounts = Counter[tuple[float, float]]
"""The number of steps taken, by noise multiplier and sampling rate."""


class StepRecord(BaseModel):
    """A record of Poisson-subsampled Gaussian mechanisms: DP-SGD steps, and noisy sample counts."""

    model_config = ConfigDict(extra="forbid")

    steps: list[tuple[Positive, UnitInterval, Index]]
    """Rows of noise multiplier, sampling rate and step count."""

    def count_steps(self) -> StepCounts:
        """Return the number of steps by noise multiplier and sampling rate."""
        step_counts: StepCounts = Counter()
        for noise, sampling_rate, count in self.steps:
            step_counts[noise, sampling_rate] += count
        return step_counts

    def add_steps(self, added_counts: StepCounts) -> None:
        """Add `added_counts`, which are by noise multiplier and sampling rate."""
        self.steps = [(*key, count) for key, count in (self.count_steps() + added_counts).items()]


class JobSpending(StepRecord):
    """The part of an account's steps that one job has taken."""

    sample_counts: dict[str, Count] = {}
    """By node name, the noisy sample count that was drawn for this job."""


class AccountContent(StepRecord):
    """The content of an account file. `steps` includes every job's."""

    format: Literal[1] = 1
    jobs: dict[str, JobSpending] = {}

    def count_unattributed_steps(self) -> StepCounts:
        """Return the steps that are in no entry of `jobs`."""
        return self.count_steps() - sum((job.count_steps() for job in self.jobs.values()), Counter())


def create_account(path: Path) -> bool:
    """Create an account with nothing spent and return True, unless `path` exists."""
    create_private_directory(path.resolve().parent)
    with lock_account(path):
        if is_missing := not path.exists():
            write_account(path, AccountContent(steps=[]))
    return is_missing


@contextmanager
def lock_account(path: Path) -> Iterator[None]:
    """Hold the lock of the account at `path`, against other threads and processes."""
    path = path.resolve()
    if not path.parent.is_dir():  # `FileLock` would create it.
        raise _build_missing_error(path)
    with FileLock(path.with_name(f".{path.name}.lock"), mode=PRIVATE_FILE_MODE):
        yield


def read_account(path: Path) -> AccountContent:
    """Return the account at `path`. Raise `UserError` if it is missing or damaged."""
    try:
        return AccountContent.model_validate_json(path.read_bytes())
    except FileNotFoundError as error:
        raise _build_missing_error(path) from error
    except (OSError, ValidationError) as error:
        raise UserError(f"The privacy account {path} cannot be read. Restore it from a backup.") from error


def write_account(path: Path, content: AccountContent) -> None:
    """Replace the account at `path`, whose lock the caller holds. The change survives a power failure on return."""
    path = path.resolve()
    write_atomically(path, content.model_dump_json(exclude=None if content.jobs else {"jobs"}))
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _build_missing_error(path: Path) -> UserError:
    return UserError(
        f"The privacy account {path} is missing, so the spent budget is unknown. Restore it from a backup."
    )
