"""Checks that an output directory is used by one command at a time, and for one job. It needs no torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedloom.common.errors import UserError
from fedloom.common.files import PRIVATE_FILE_MODE, create_private_directory

OUTPUT_FILES = ("model.safetensors", "exported.safetensors", "report.html", "result.json")
"""A finished job's files, in the order of writing. `result.json` is last, since it marks the job as finished."""
WORK_DIRECTORY_NAME = ".unfinished"
"""The subdirectory for checkpoints and other files that are deleted when the job finishes."""

_IGNORED_KEYS = ("device", "data.path")
"""Settings that may change when a job is resumed."""
_LOCK_TIMEOUT_SECONDS = 3


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its lock. Raise `UserError` if it is unwritable or another process holds the lock."""
    lock = FileLock(directory / ".lock", timeout=_LOCK_TIMEOUT_SECONDS, mode=PRIVATE_FILE_MODE)
    try:
        create_private_directory(directory)
        lock.acquire()
    except Timeout as error:
        raise UserError(f"Another command is writing to {directory}. Wait for it, or choose another --out.") from error
    except OSError as error:
        raise UserError(f"Cannot write to {directory}: {error.strerror}. Choose another --out.") from error
    try:
        yield
    finally:
        lock.release()


def find_job_difference(stored: Mapping[str, Any], requested: Mapping[str, Any], prefix: str = "") -> str | None:
    """Describe the first setting in which two dumped jobs differ, or return None if they match."""
    for name in {**requested, **stored}:
        stored_value, requested_value = stored.get(name), requested.get(name)
        if isinstance(stored_value, dict) and isinstance(requested_value, dict):
            if difference := find_job_difference(stored_value, requested_value, f"{prefix}{name}."):
                return difference
        elif stored_value != requested_value and prefix + name not in _IGNORED_KEYS:
            return f"{prefix}{name} is {stored_value!r:.60} there and {requested_value!r:.60} here"
    return None
