"""Reading an organisation's exact evaluation counts from its own store, as its admin."""

from fedloom.ledger.records import RoundRecord
from fedloom.ledger.store.blob_store import EXACT_METRICS, METRICS, BlobKey
from fedloom.ledger.store.client import StoreClient, StoreError
from fedloom.metrics import Counts
from fedloom.metrics.metrics_file import MAX_METRICS_FILE_BYTES, MetricsFile


def read_exact_counts(store: StoreClient, job_name: str, round_record: RoundRecord, organisation: str) -> Counts | None:
    """Return the exact counts of `organisation`, which owns `store`, or None if it posted none or they are lost."""

    def read_file(namespace: str, digest: str) -> MetricsFile:
        content = store.get_blob(BlobKey(job_name, namespace, digest), MAX_METRICS_FILE_BYTES)
        return MetricsFile.from_bytes(content, job_name, round_record.round_number, organisation)

    if not (released_digest := round_record.metrics_digests.get(organisation)):
        return round_record.metrics.get(organisation)
    try:
        exact_digest = read_file(METRICS, released_digest).exact_sha256
        return read_file(EXACT_METRICS, exact_digest).counts if exact_digest else None
    except (StoreError, ValueError):
        return None
