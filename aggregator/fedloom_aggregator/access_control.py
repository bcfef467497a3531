"""Access control for the organisation's store, decided from each job's state on the ledger."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fedloom.data.pool.contributions import MAX_POOL_BYTES
from fedloom.data.pool.encryption import KEY_BYTES
from fedloom.ledger.client import Client
from fedloom.ledger.contract import Contract
from fedloom.ledger.records import JobRecord, JobStatus
from fedloom.ledger.store.blob_store import EXACT_METRICS, KEYS, METRICS, MODELS, POOL, BlobKey
from fedloom.ledger.store.client import StoreError
from fedloom.ledger.store.server import Caller
from fedloom.protocol.job_spec import JobSpec
from fedloom_aggregator.blob_fetcher import BlobFetcher
from fedloom_aggregator.budget_declarations import BudgetDeclarations

_RAW_DATA_NAMESPACES = (KEYS, POOL)
"""The namespaces that expose samples: the pool, and the keys of the contributions to it."""
_METRICS_NAMESPACES = (METRICS, EXACT_METRICS)


class LedgerAccessPolicy:
    """The store server's `AccessPolicy`. `docs/services.md` has the rules as a table."""

    def __init__(self, client: Client, blob_fetcher: BlobFetcher, budgets: BudgetDeclarations) -> None:
        self._client = client
        self._blob_fetcher = blob_fetcher
        self._budgets = budgets
        self._organisation = client.profile.connection.organisation
        self._job_records: dict[str, JobRecord] = {}
        self._job_specs: dict[str, JobSpec] = {}
        self._statuses: dict[str, JobStatus] = {}
        self._query_lock = threading.Lock()
        self._latest_query: tuple[float, JobStatus] | None = None
        """The monotonic start time and the result of the latest status query."""

    def cache_status(self, status: JobStatus) -> None:
        """Record a job's latest status, so that most requests need no ledger query."""
        self._statuses[status.job.proposal.job_name] = status

    def authorise_read(self, caller: Caller, key: BlobKey) -> Path | None:
        """Return the blob's path, or None if it is unavailable. Raise PermissionError if `caller` may not read it.

        For a caller of this organisation, a missing or corrupt blob is first downloaded from the other stores. A
        metrics file is not, because its dishonest author could stall the caller: `MetricsReplicator` downloads those.
        """
        status = self._require_permission(self._may_read, caller, key)
        blob_store = self._blob_fetcher.blob_store
        if caller.organisation != self._organisation:  # It verifies the digest itself, and can ask other stores.
            return blob_store.get_path(key) if blob_store.has_blob(key) else None
        if (path := blob_store.find_blob(key)) or key.namespace in _METRICS_NAMESPACES:
            return path
        if key.round_number:
            federation = self._get_job_spec(key.job_name).federation
            if not federation.is_round_retained(key.round_number, status.job.round_number):
                return None
        with suppress(StoreError):  # The other organisations may have made the round final before this one.
            max_bytes = 2 * MAX_POOL_BYTES if key.namespace == POOL else self._get_job_spec(key.job_name).max_file_bytes
            self._blob_fetcher.fetch_content(key, max_bytes, status.job.model_holders)
        return blob_store.find_blob(key)

    def authorise_write(self, caller: Caller, key: BlobKey) -> int:
        """Return the blob's maximum size in bytes. Raise PermissionError if `caller` may not write it."""
        self._require_permission(self._may_write, caller, key)
        return KEY_BYTES if key.namespace == KEYS else self._get_job_spec(key.job_name).max_file_bytes

    def record_budget(self, caller: Caller, dataset_name: str) -> None:
        """Record a node's privacy budget. Raise PermissionError unless `caller` is a node of this organisation."""
        if (caller.organisation, caller.role) != (self._organisation, "node"):
            raise PermissionError(f"only {self._organisation}'s nodes may declare a privacy budget here")
        self._budgets.add_dataset(dataset_name, caller.name)

    def _may_read(self, caller: Caller, key: BlobKey, status: JobStatus) -> bool:
        job = status.job
        if key.namespace == MODELS and key.digest == job.proposal.model_digest and not job.members:
            is_invited = any(invitation.name == caller.organisation for invitation in job.proposal.organisations)
            if is_invited and self._get_job_spec(key.job_name).start == "seed":  # An approver verifies it beforehand.
                return True
        if key.namespace in _RAW_DATA_NAMESPACES and (job.phase == "ended" or self._organisation in job.departed):
            return False
        if key.namespace in _METRICS_NAMESPACES:
            if caller.organisation == self._organisation:
                return caller.role in ("admin", "aggregator")
            return (
                key.namespace == METRICS and caller.role == "aggregator" and caller.organisation in job.active_members
            )
        is_from_final_round = key.round_number is not None and key.round_number < job.round_number
        if caller.role == "admin":  # An admin needs the updates of final rounds for an audit.
            return caller.organisation == self._organisation and (key.namespace == MODELS or is_from_final_round)
        if caller.role == "node":
            return self._is_own_node(caller, key.job_name) and key.namespace in (MODELS, POOL)
        if caller.organisation not in job.active_members:
            return False
        # No update is readable while submissions are open, so an attacker cannot adapt its own update to it.
        is_closed = status.round_record is not None and status.round_record.phase != "submit"
        return key.round_number is None or is_from_final_round or (key.round_number == job.round_number and is_closed)

    def _may_write(self, caller: Caller, key: BlobKey, status: JobStatus) -> bool:
        job = status.job
        if caller.role == "admin":
            return caller.organisation == self._organisation and key.namespace == MODELS
        is_for_open_round = key.namespace == KEYS if job.round_number == 0 else key.round_number == job.round_number
        is_active = job.phase == "running" and self._organisation in job.active_members
        return caller.role == "node" and is_active and is_for_open_round and self._is_own_node(caller, key.job_name)

    def _require_permission(
        self, is_allowed: Callable[[Caller, BlobKey, JobStatus], bool], caller: Caller, key: BlobKey
    ) -> JobStatus:
        """Return a status at which `is_allowed` holds, or raise PermissionError.

        A cached status can grant access, except to raw data and to another organisation's request for metrics. Only a
        fresh status can deny it.
        """
        is_metrics_release = key.namespace == METRICS and caller.organisation != self._organisation
        status = (
            None if is_metrics_release or key.namespace in _RAW_DATA_NAMESPACES else self._statuses.get(key.job_name)
        )
        if status and is_allowed(caller, key, status):
            return status
        status = self._query_status(key.job_name)
        if is_allowed(caller, key, status):
            return status
        raise PermissionError(f"{caller.organisation}'s {caller.role} may not use {key.namespace} at this point")

    def _query_status(self, job_name: str) -> JobStatus:
        """Return the result of a status query that started after this call did.

        Requests arrive in bursts, so the threads that wait for the lock share the next query.
        """
        called_at = time.monotonic()
        with self._query_lock:
            if self._latest_query:
                queried_at, status = self._latest_query
                if queried_at > called_at and status.job.proposal.job_name == job_name:
                    return status
            self._latest_query = time.monotonic(), Contract(self._client, job_name).get_status()
            return self._latest_query[1]

    def _is_own_node(self, caller: Caller, job_name: str) -> bool:
        """Return whether `caller` is a node of this organisation that participates in the job."""
        return caller.organisation == self._organisation and any(
            (participant.organisation, participant.name) == (caller.organisation, caller.name)
            for participant in self._get_job_record(job_name).participants
        )

    def _get_job_spec(self, job_name: str) -> JobSpec:
        if job_name not in self._job_specs:
            self._job_specs[job_name] = JobSpec.from_proposal(self._get_job_record(job_name).proposal)
        return self._job_specs[job_name]

    def _get_job_record(self, job_name: str) -> JobRecord:
        """Return the job's record. It is cached once the job has started, which fixes its proposal and participants."""
        record = self._job_records.get(job_name) or Contract(self._client, job_name).get_job()
        if record.members:
            self._job_records[job_name] = record
        return record
