"""The action log: which person took which action, when, and with what outcome."""

import getpass
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from fedloom.common.csv_export import encode_csv
from fedloom.ledger.errors import RevocationPendingError, Unavailable
from fedloom_gateway.config import GatewayConfig
from fedloom_gateway.database import Database, get_utc_time
from fedloom_gateway.schemas import ResponseModel

_SCHEMA = """CREATE TABLE IF NOT EXISTS log (
    id INTEGER PRIMARY KEY, time TEXT, person TEXT, token TEXT, action TEXT, subject TEXT, detail TEXT, outcome TEXT)"""


class LogEntry(ResponseModel):
    """One logged action.

    `outcome` is `done`, `repeated`, `pending` (a revocation was left to the automatic retry), `failed: ` and the error
    message, or `unknown`: the action is in progress, or the gateway or the ledger stopped during it.
    """

    id: int
    time: datetime
    person: str
    token: str
    action: str
    subject: str
    detail: str
    outcome: str


@dataclass
class PendingAction:
    """The fields of a log entry that an action may update while it runs."""

    subject: str
    detail: str
    is_repeated: bool = False


class ActionLog:
    """The database `log.db`."""

    def __init__(self, state_directory: Path) -> None:
        self._database = Database(state_directory / "log.db", _SCHEMA)

    @contextmanager
    def record_action(
        self, person: str, token_id: str, action: str, subject: str, detail: str = ""
    ) -> Iterator[PendingAction]:
        """Log the action that runs inside the context, and its outcome.

        The entry is on disk before the action begins, so no action runs without one. After `Unavailable` the outcome
        stays `unknown`, because the ledger may have committed the transaction.
        """
        ((entry_id,),) = self._database.execute_statement(
            "INSERT INTO log VALUES (NULL, ?, ?, ?, ?, ?, ?, 'unknown') RETURNING id",
            *(f"{get_utc_time():%FT%TZ}", person, token_id, action, subject, detail),
        )
        pending = PendingAction(subject, detail)
        try:
            yield pending
        except Unavailable:
            raise
        except RevocationPendingError:
            self._write_outcome(entry_id, pending, "pending")
            raise
        except Exception as error:
            self._write_outcome(entry_id, pending, f"failed: {error!s:.500}")
            raise
        self._write_outcome(entry_id, pending, "repeated" if pending.is_repeated else "done")

    def record_event(self, action: str, subject: str, detail: str) -> None:
        """Log an action that the gateway has completed by itself."""
        self._database.execute_statement(
            "INSERT INTO log VALUES (NULL, ?, 'the gateway', '', ?, ?, ?, 'done')",
            *(f"{get_utc_time():%FT%TZ}", action, subject, detail),
        )

    def list_entries(self, offset: int, limit: int) -> list[LogEntry]:
        """Return at most `limit` entries, newest first, skipping the newest `offset`."""
        rows = self._database.execute_statement("SELECT * FROM log ORDER BY id DESC LIMIT ? OFFSET ?", limit, offset)
        return [LogEntry(**row) for row in rows]

    def count_entries(self) -> int:
        """Return the number of entries."""
        return int(self._database.execute_statement("SELECT count(*) FROM log")[0][0])

    def stream_csv(self) -> Iterator[bytes]:
        """Yield the whole log as CSV, oldest entry first, in chunks."""
        yield encode_csv([LogEntry.model_fields])
        last_id = 0
        while rows := self._database.execute_statement(
            "SELECT * FROM log WHERE id > ? ORDER BY id LIMIT 1000", last_id
        ):
            yield encode_csv(rows)
            last_id = rows[-1]["id"]

    def _write_outcome(self, entry_id: int, pending: PendingAction, outcome: str) -> None:
        encodable_outcome = outcome.encode(errors="replace").decode()
        values = pending.subject, pending.detail, encodable_outcome, entry_id
        self._database.execute_statement("UPDATE log SET subject = ?, detail = ?, outcome = ? WHERE id = ?", *values)


def record_operator_action(config_path: Path, action: str, subject: str) -> AbstractContextManager[PendingAction]:
    """Log an action of a command on the gateway's host, which needs no token, under the operating system's user."""
    action_log = ActionLog(GatewayConfig.from_file(config_path).state_directory)
    return action_log.record_action(f"{getpass.getuser()} on the host", "", action, subject)
