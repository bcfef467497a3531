"""An on-disk cache of final rounds and of small files from the store, so that memory use does not grow with a job."""

import json
from pathlib import Path

from fedloom.ledger.store.blob_store import MODELS, BlobKey
from fedloom.ledger.store.client import StoreClient, StoreError
from fedloom_gateway.database import Database
from fedloom_gateway.rounds import CurvePoint, RoundDetail

_MAX_BLOB_BYTES = 4 << 20

# Rounds are reloaded from the ledger at each start. A blob's key is its digest, so it cannot become stale.
_SCHEMA = """
DROP TABLE IF EXISTS rounds;
CREATE TABLE rounds (job TEXT, round INTEGER, rejections INTEGER, metrics TEXT, body TEXT, PRIMARY KEY (job, round));
CREATE TABLE IF NOT EXISTS files (digest TEXT PRIMARY KEY, content BLOB)"""


class RoundCache:
    """The database `cache.db`, shared by all jobs."""

    def __init__(self, state_directory: Path, store: StoreClient) -> None:
        self._database, self._store = Database(state_directory / "cache.db", _SCHEMA, durable=False), store

    def get_blob(self, job_name: str, digest: str, namespace: str = MODELS, *, fetch: bool = True) -> bytes | None:
        """Return a report, a layout or a metrics file, or None. With `fetch`, a miss is requested from the store."""
        if rows := self._database.execute_statement("SELECT content FROM files WHERE digest = ?", digest):
            return bytes(rows[0][0])
        if not fetch:
            return None
        try:
            content = self._store.get_blob(BlobKey(job_name, namespace, digest), _MAX_BLOB_BYTES)
        except StoreError:
            return None
        self._database.execute_statement("INSERT OR IGNORE INTO files VALUES (?, ?)", digest, content)
        return content

    def put_round(self, job_name: str, detail: RoundDetail) -> None:
        """Insert or replace one round of a job."""
        row = job_name, detail.round_number, len(detail.rejected), json.dumps(detail.metrics), detail.model_dump_json()
        self._database.execute_statement("INSERT OR REPLACE INTO rounds VALUES (?, ?, ?, ?, ?)", *row)

    def list_rounds_json(self, job_name: str, first_round: int, last_round: int) -> list[str]:
        """Return the rounds from `first_round` to `last_round` inclusive, as the JSON that the API serves."""
        query = "SELECT body FROM rounds WHERE job = ? AND round BETWEEN ? AND ? ORDER BY round"
        return [body for (body,) in self._database.execute_statement(query, job_name, first_round, last_round)]

    def compute_curve(self, job_name: str, rounds_per_point: int) -> list[CurvePoint]:
        """Return a point for each `rounds_per_point` rounds: the last with metrics, and the rejections in them all."""
        # SQLite takes the bare columns `round` and `metrics` from the row in which max() finds its maximum.
        query = """SELECT round, metrics, max(round - ?2 * (metrics = '{}')), sum(rejections)
                   FROM rounds WHERE job = ?1 GROUP BY (round - 1) / ?2 ORDER BY round"""
        rows = self._database.execute_statement(query, job_name, rounds_per_point)
        return [
            CurvePoint(round_number=round_number, metrics=json.loads(metrics), rejection_count=rejection_count)
            for round_number, metrics, _, rejection_count in rows
        ]
