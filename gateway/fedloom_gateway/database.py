"""SQLite access for the token store, the action log and the round cache."""

import sqlite3
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedloom.common.errors import JobError, UserError
from fedloom.common.files import create_private_directory


class Database:
    """An SQLite file, readable only by its owner, that threads and processes can share."""

    def __init__(self, path: Path, schema: str, *, durable: bool = True) -> None:
        """Open or create `path` and apply `schema`. Without `durable`, a power failure may lose the latest writes."""
        self._path, self._lock = path, threading.Lock()
        try:
            create_private_directory(path.parent)
            path.touch(mode=0o600)
            self._connection = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
            self._connection.executescript(
                f"PRAGMA journal_mode = WAL; PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}; {schema}"
            )
        except (OSError, sqlite3.Error) as error:
            raise UserError(
                f"Cannot open {path}: {error}. Repair or restore it, or set `folder` to another directory."
            ) from error
        self._connection.row_factory = sqlite3.Row

    def execute_statement(self, statement: str, *parameters: object) -> list[Any]:
        """Execute `statement` in its own transaction, and return its rows."""
        try:
            with self._lock:
                return self._connection.execute(statement, parameters).fetchall()
        except sqlite3.OperationalError as error:
            raise JobError(f"Cannot use {self._path.name}: {error}. Check the gateway's disk.") from error


def get_utc_time() -> datetime:
    """Return the current time in UTC, truncated to the whole seconds that the databases store."""
    return datetime.now(UTC).replace(microsecond=0)
