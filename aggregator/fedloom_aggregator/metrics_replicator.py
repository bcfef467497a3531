"""Copying the other members' metrics files to the local store, so that they stay readable while a member is offline."""

import logging
import threading
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Self

from fedloom.common.errors import JobError
from fedloom.common.retry_schedule import RetrySchedule
from fedloom.ledger.client import Client
from fedloom.ledger.contract import MAX_PAGE_SIZE, Contract
from fedloom.ledger.records import JobStatus
from fedloom.ledger.store.blob_store import METRICS, BlobKey, BlobStore
from fedloom.ledger.store.client import StoreClient, StoreError
from fedloom.ledger.subscription import JobEvent
from fedloom.metrics.metrics_file import MAX_METRICS_FILE_BYTES
from fedloom_aggregator.blob_fetcher import BlobFetcher

log = logging.getLogger("fedloom")

_BATCH_SECONDS = 0.5
"""Events are handled in batches, so that a job with short rounds costs few ledger queries."""
_IDLE_SECONDS = 2.0
"""The minimum interval between retries that fail. It limits the load that digests without a file can cause."""

_Download = tuple[BlobKey, tuple[str, ...]]
"""A file, and the organisations that may hold it."""


class MetricsReplicator:
    """As a context manager, downloads in the background every metrics file whose digest is on the ledger.

    No round waits for it. Each member's files have their own thread, so a slow or missing one delays no other member's.
    """

    def __init__(self, client: Client, blob_store: BlobStore, remote_stores: Mapping[str, StoreClient]) -> None:
        self._client, self._blob_store, self._remote_stores = client, blob_store, remote_stores
        self._job_names: set[str] = set()
        self._changed_rounds: SimpleQueue[tuple[str, int | None]] = SimpleQueue()
        """Job names with a round number, or with None for all of the job's final rounds."""
        self._downloads_by_author: dict[str, SimpleQueue[_Download]] = {}
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._discover_files, name="metrics", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    def handle_status(self, status: JobStatus) -> None:
        """Start replicating the job of `status`, unless that has begun."""
        if (job_name := status.job.proposal.job_name) not in self._job_names:
            self._job_names.add(job_name)
            self._changed_rounds.put((job_name, None))

    def handle_event(self, event: JobEvent) -> None:
        """Schedule the download of the file that a `Measure` event announces."""
        if event.name == "Measure" and event.job_name in self._job_names:
            self._changed_rounds.put((event.job_name, event.round_number))

    def _discover_files(self) -> None:
        rounds_by_job: defaultdict[str, set[int | None]] = defaultdict(set)
        while not self._stopped.wait(_BATCH_SECONDS):
            while not self._changed_rounds.empty():
                job_name, round_number = self._changed_rounds.get()
                rounds_by_job[job_name].add(round_number)
            for job_name in list(rounds_by_job):
                with suppress(JobError, OSError):  # The next batch retries.
                    self._queue_downloads(Contract(self._client, job_name), rounds_by_job[job_name])
                    del rounds_by_job[job_name]

    def _queue_downloads(self, contract: Contract, changed_rounds: set[int | None]) -> None:
        job = contract.get_status().job
        if contract.organisation not in job.active_members:
            return
        round_numbers = range(1, job.round_number) if None in changed_rounds else sorted(filter(None, changed_rounds))
        last_read_round = 0
        for round_number in round_numbers:
            if round_number <= last_read_round:
                continue
            last_read_round = min(round_numbers[-1], round_number + MAX_PAGE_SIZE - 1)
            for round_record in contract.list_rounds(round_number, last_read_round - round_number + 1):
                for author, digest in round_record.metrics_digests.items():
                    if not self._blob_store.find_blob(key := BlobKey(contract.job_name, METRICS, digest)):
                        self._get_download_queue(author).put((key, tuple(dict.fromkeys([author, *job.members]))))

    def _get_download_queue(self, author: str) -> SimpleQueue[_Download]:
        if author not in self._downloads_by_author:
            downloads = self._downloads_by_author[author] = SimpleQueue()
            threading.Thread(target=self._download_files, args=(downloads,), name="metrics", daemon=True).start()
        return self._downloads_by_author[author]

    def _download_files(self, downloads: SimpleQueue[_Download]) -> None:
        """Download each queued file once. A failed one is retried while the queue is empty, one file at a time."""
        fetcher = BlobFetcher(self._blob_store, self._remote_stores)
        failed_downloads, has_succeeded = RetrySchedule[_Download](), False
        while not self._stopped.is_set():
            try:
                due_downloads = [downloads.get(timeout=0 if has_succeeded else _IDLE_SECONDS)]
            except Empty:
                due_downloads = failed_downloads.list_due_items(1)
            has_succeeded = False
            for key, holders in due_downloads:
                try:
                    fetcher.fetch_content(key, MAX_METRICS_FILE_BYTES, holders)
                except (StoreError, OSError) as error:
                    log.debug("The metrics file %s is unavailable, will retry: %s", key, error)
                    failed_downloads.record_failure((key, holders))
                else:
                    failed_downloads.discard_item((key, holders))
                    has_succeeded = True
