"""Loading the counts that a job's organisations released, from the metrics files in the organisation's own store."""

from contextlib import suppress

from fedloom.common.retry_schedule import RetrySchedule
from fedloom.ledger.records import RoundRecord
from fedloom.ledger.store.blob_store import METRICS
from fedloom.ledger.store.client import StoreClient
from fedloom.metrics import Counts
from fedloom.metrics.metrics_file import MetricsFile
from fedloom_gateway.cache import RoundCache

_MAX_RETRIES_PER_CALL = 20


class CountsLoader:
    """Reads one job's metrics files through the cache, and retries those that the store does not have yet."""

    def __init__(self, job_name: str, cache: RoundCache) -> None:
        self._job_name, self._cache = job_name, cache
        self._missing_files = RetrySchedule[tuple[int, str]]()
        """Round numbers with a digest."""

    def load_counts(self, record: RoundRecord, *, is_member: bool, fetch: bool) -> dict[str, Counts]:
        """Return the round's counts by organisation. One whose file is missing or malformed is omitted."""
        digests = record.metrics_digests
        counts: dict[str, Counts] = {name: posted for name, posted in record.metrics.items() if name not in digests}
        for organisation, digest in digests.items() if is_member else ():
            content = self._cache.get_blob(self._job_name, digest, METRICS, fetch=fetch)
            if content is None:
                self._missing_files.record_failure((record.round_number, digest))
                continue
            with suppress(ValueError):
                metrics_file = MetricsFile.from_bytes(content, self._job_name, record.round_number, organisation)
                counts[organisation] = metrics_file.counts
        return dict(sorted(counts.items()))

    def retry_missing_files(self, store: StoreClient) -> set[int]:
        """Request some of the missing files again, and return the rounds of those that arrived."""
        due_files, completed_rounds = self._missing_files.list_due_items(_MAX_RETRIES_PER_CALL), set()
        fetch = bool(due_files) and store.is_reachable()
        for round_number, digest in due_files:
            if self._cache.get_blob(self._job_name, digest, METRICS, fetch=fetch) is None:
                self._missing_files.record_failure((round_number, digest))
            else:
                self._missing_files.discard_item((round_number, digest))
                completed_rounds.add(round_number)
        return completed_rounds
