"""Blocks, state and private data in one SQLite file. A block and its effects are written in one transaction."""

import sqlite3
import time
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from fabric_protos.common.common_pb2 import Block
from fabric_protos.gateway.gateway_pb2 import ChaincodeEventsResponse

from fedloom.common.errors import UserError
from fedloom.common.files import create_private_directory
from fedloom.ledger.validation import StateKey, ValidationResult, Version

FORMAT = 1
UNCOMMITTED_RETENTION_SECONDS = 3600
"""How long private data is kept for a transaction that was endorsed and never committed."""

_SCHEMA = f"""
BEGIN;
CREATE TABLE blocks (channel TEXT, number INTEGER, events BLOB, block BLOB NOT NULL, PRIMARY KEY (channel, number));
CREATE TABLE transactions (channel TEXT, id TEXT, block INTEGER, code INTEGER, PRIMARY KEY (channel, id)) WITHOUT ROWID;
CREATE TABLE state (
    channel TEXT, namespace TEXT, collection TEXT, name BLOB, block INTEGER, position INTEGER, value BLOB NOT NULL,
    PRIMARY KEY (channel, namespace, collection, name)
);
CREATE TABLE private (
    channel TEXT, namespace TEXT, collection TEXT, name BLOB, hash BLOB, endorsed REAL, padding BLOB, value BLOB,
    PRIMARY KEY (channel, namespace, collection, name, hash)
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_KEY_CONDITION = "channel = ? AND namespace = ? AND collection = ? AND name = ?"


class Database:
    """The ledger's SQLite file, opened exclusively and created if absent.

    For private data, the table `state` has the hashes of key and value, as a block does; `private` maps them to the
    value.
    """

    def __init__(self, path: Path) -> None:
        create_private_directory(path.parent)
        path.touch(mode=0o600)
        self._connection = sqlite3.connect(path, timeout=1)
        try:
            for pragma in (
                "locking_mode = EXCLUSIVE",
                "journal_mode = WAL",
                "synchronous = FULL",
                "secure_delete = ON",
            ):
                self._connection.execute(f"PRAGMA {pragma}")
            (file_format,) = self._fetch_row("PRAGMA user_version")
            if file_format == 0:
                self._connection.executescript(_SCHEMA)
            elif file_format != FORMAT:
                raise UserError(
                    f"{path} is a ledger of format {file_format}, and this Fedloom reads format {FORMAT}. "
                    "Use the version of Fedloom that made it."
                )
            self._erase_deleted_data()
        except sqlite3.DatabaseError as error:
            raise UserError(
                f"The ledger {path} cannot be opened ({error}). Stop whatever else uses it, or restore a backup."
            ) from error

    def close(self) -> None:
        """Close the file and release its lock."""
        self._connection.close()

    def get_height(self, channel: str) -> int:
        """Return the channel's number of blocks."""
        return int(self._fetch_row("SELECT coalesce(max(number) + 1, 0) FROM blocks WHERE channel = ?", channel)[0])

    def get_block(self, channel: str, block_number: int) -> Any:
        """Return an existing block as a Block message."""
        return Block.FromString(
            self._fetch_row("SELECT block FROM blocks WHERE channel = ? AND number = ?", channel, block_number)[0]
        )

    def get_events(self, channel: str, block_number: int) -> Any:
        """Return an existing block's ChaincodeEventsResponse."""
        (events,) = self._fetch_row("SELECT events FROM blocks WHERE channel = ? AND number = ?", channel, block_number)
        return ChaincodeEventsResponse.FromString(events)

    def get_transaction_status(self, channel: str, transaction_id: str) -> tuple[int, int] | None:
        """Return the block number and validation code of the first transaction with this id, or None."""
        row = self._fetch_row(
            "SELECT block, code FROM transactions WHERE channel = ? AND id = ?", channel, transaction_id
        )
        return (row[0], row[1]) if row else None

    def read_state(self, channel: str, key: StateKey) -> tuple[Version | None, bytes]:
        """Return the version and value of `key`, or `(None, b"")` if it is absent."""
        row = self._fetch_row(f"SELECT block, position, value FROM state WHERE {_KEY_CONDITION}", channel, *key)
        return (Version(row[0], row[1]), row[2]) if row else (None, b"")

    def read_range(self, channel: str, start: StateKey, end: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        """Return up to `limit` names and values from `start` to before `end`. An empty `end` means no upper bound."""
        query = (
            "SELECT name, value FROM state WHERE channel = ? AND namespace = ? AND collection = ? "
            "AND name >= ? AND name < ? ORDER BY name LIMIT ?"
        )
        return self._connection.execute(
            query, (channel, *start, end or b"\xff", limit)
        ).fetchall()  # UTF-8 has no byte FF.

    def read_private(self, channel: str, key: StateKey, value_hash: bytes) -> bytes | None:
        """Return the private value of `key` that has `value_hash`, or None."""
        row = self._fetch_row(
            f"SELECT value FROM private WHERE {_KEY_CONDITION} AND hash = ?", channel, *key, value_hash
        )
        return row[0] if row else None

    def store_private(self, channel: str, values: Mapping[StateKey, bytes]) -> None:
        """Store private values at endorsement: their transaction has only hashes, and may commit after a restart.

        The padding moves each value out of the table's own pages, where rebalancing leaves stray copies, into overflow
        pages, which deletion zeroes.
        """
        rows = [(channel, *key, sha256(value).digest(), time.time(), value) for key, value in values.items()]
        with self._connection:
            self._connection.executemany("REPLACE INTO private VALUES (?, ?, ?, ?, ?, ?, zeroblob(4096), ?)", rows)

    def append_block(self, channel: str, block: Any, results: Sequence[ValidationResult]) -> None:
        """Store `block` and apply the effects in its validation `results`, atomically."""
        block_number = block.header.number
        events = [result.effects.event for result in results if result.effects.event]
        response = ChaincodeEventsResponse(block_number=block_number, events=events)
        with self._connection:
            row = (channel, block_number, response.SerializeToString(), block.SerializeToString())
            self._connection.execute("INSERT INTO blocks VALUES (?, ?, ?, ?)", row)
            for transaction_index, result in enumerate(results):
                self._apply_result(channel, result, Version(block_number, transaction_index))
        if any(result.effects.purges for result in results):
            self._erase_deleted_data()

    def _apply_result(self, channel: str, result: ValidationResult, version: Version) -> None:
        status = (channel, result.transaction_id, version.block_number, result.code)
        self._connection.execute("INSERT OR IGNORE INTO transactions VALUES (?, ?, ?, ?)", status)
        for key, value in result.effects.writes.items():
            if value is None:
                self._connection.execute(f"DELETE FROM state WHERE {_KEY_CONDITION}", (channel, *key))
            else:
                self._connection.execute(
                    "REPLACE INTO state VALUES (?, ?, ?, ?, ?, ?, ?)", (channel, *key, *version, value)
                )
        for key in result.effects.purges:
            self._connection.execute(f"DELETE FROM private WHERE {_KEY_CONDITION}", (channel, *key))

    def _erase_deleted_data(self) -> None:
        """Delete expired uncommitted private values. Truncate the write-ahead log, which retains deleted data."""
        with self._connection:
            self._connection.execute(
                "DELETE FROM private AS p WHERE endorsed < ? AND NOT EXISTS (SELECT 1 FROM state WHERE value = p.hash "
                "AND (channel, namespace, collection, name) = (p.channel, p.namespace, p.collection, p.name))",
                (time.time() - UNCOMMITTED_RETENTION_SECONDS,),
            )
        self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _fetch_row(self, query: str, *values: object) -> Any:
        return self._connection.execute(query, values).fetchone()
