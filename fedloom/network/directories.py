"""The current user's XDG directories for Fedloom, and an exclusive lock on any directory."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def get_cache_directory() -> Path:
    """Return `$XDG_CACHE_HOME/fedloom`, by default under `~/.cache`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "fedloom"


def get_data_directory() -> Path:
    """Return `$XDG_DATA_HOME/fedloom`, by default under `~/.local/share`."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share").absolute() / "fedloom"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive `flock` on `directory`, against other threads and processes. It needs no write permission."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
