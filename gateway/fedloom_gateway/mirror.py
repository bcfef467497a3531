"""The gateway's copy of the ledger's jobs. Chaincode events keep it current, so reads do not wait for the ledger."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from pydantic import Field

from fedloom.common.errors import JobError
from fedloom.ledger.client import Client
from fedloom.ledger.contract import Contract, list_jobs
from fedloom.ledger.errors import Refused, Unavailable
from fedloom.ledger.profile import CHANNELS, MAIN_CHANNEL
from fedloom.ledger.store.client import StoreClient
from fedloom.ledger.subscription import JobEvent, Subscription
from fedloom.protocol.status_messages import describe_blocked_step, describe_status
from fedloom_gateway.cache import RoundCache
from fedloom_gateway.history import RoundHistory
from fedloom_gateway.jobs import JobSnapshot, ParsedJobSpec
from fedloom_gateway.schemas import ResponseModel

logger = logging.getLogger("fedloom")

_REFRESH_INTERVAL_SECONDS = 0.25
"""Events are applied in batches, so a busy job costs a few ledger queries a second however many events it has."""
_BACKGROUND_SLICE_SECONDS = 0.25
"""Jobs without events are loaded for this long between two batches, so that a long history delays no running job."""
_ERROR_BACKOFF_SECONDS = 0.5
_HEALTH_CHECK_SECONDS = 2
"""Both the interval and the timeout of the ledger's health check."""
_SUBSCRIBE_TIMEOUT_SECONDS = 10
_MAX_RECENT_EVENTS = 2000


class GatewayEvent(ResponseModel):
    """A server-sent event.

    `name` is a committed chaincode function, `Connected` at the start of a stream, `Loaded` when the gateway has loaded
    more of a job, or `Audited` when an audit has ended.
    """

    name: str
    job_name: str = Field(alias="job")
    round_number: int = Field(default=0, alias="round")


class MirroredJob:
    """The latest snapshot and the round history of one job."""

    def __init__(self, contract: Contract, store: StoreClient, cache: RoundCache) -> None:
        self.contract, self.history = contract, RoundHistory(contract, store, cache)
        self._lock, self._are_rounds_readable = threading.Lock(), True
        record = contract.get_job()
        self.snapshot = JobSnapshot(
            contract.organisation, record, ParsedJobSpec.from_proposal(record.proposal), "", None
        )
        self.refresh_snapshot()

    def refresh_snapshot(self) -> JobSnapshot:
        """Query the ledger, replace `snapshot` and return it."""
        with self._lock:
            previous, status = self.snapshot, self.contract.get_status()
            # Status omits the settings and the participants. Only the start of the job changes either.
            has_just_started = status.job.members and not previous.record.members
            full_record = self.contract.get_job() if has_just_started else previous.record
            record = status.job.model_copy(
                update={"proposal": full_record.proposal, "participants": full_record.participants}
            )
            pool = previous.pool
            is_pool_current = pool and pool.sealed and not record.termination_reason
            if record.proposal.pool.enabled and record.members and not is_pool_current:
                with suppress(Refused):
                    pool = self.contract.get_pool()
            job_spec = previous.parsed.job_spec
            is_secret_shared = job_spec and job_spec.privacy.secret_shared
            message = describe_blocked_step(self.contract, status) if is_secret_shared else describe_status(status)
            self.snapshot = JobSnapshot(previous.own_organisation, record, previous.parsed, message, pool)
            return self.snapshot

    def load_next_rounds(self) -> bool:
        """Call `RoundHistory.load_next_page`. A job with unreadable rounds is skipped, so it blocks no other job."""
        try:
            return self._are_rounds_readable and self.history.load_next_page(self.snapshot)
        except Exception as error:
            if isinstance(error, JobError) and not isinstance(error, Refused):
                raise
            logger.exception("Cannot read the rounds of job %s", self.contract.job_name)
            self._are_rounds_readable = False
            return False


class LedgerMirror:
    """All mirrored jobs. As a context manager it keeps them current in the background, across ledger outages."""

    def __init__(self, client: Client, store: StoreClient, cache: RoundCache) -> None:
        self._client, self._store, self._cache = client, store, cache
        self._jobs: dict[str, MirroredJob] = {}
        self._pending_events: deque[GatewayEvent] = deque()
        self._unloaded_names: dict[str, None] = {}
        """The jobs that the ledger listed at the start, and that have not been refreshed since."""
        self._background_queue: deque[str] = deque()
        self._subscription = Subscription(client, CHANNELS, self._handle_ledger_event, on_subscribed=self._queue_jobs)
        self._stopped = threading.Event()
        self._is_ledger_reachable = False
        self.is_store_reachable = False
        self.published_events: tuple[int, list[GatewayEvent]] = 0, []
        """The number of events published so far, and the most recent ones. The mirror already reflects them."""

    def __enter__(self) -> Self:
        self._subscription.start_delivery()
        for task in (self._apply_events, self._check_health):
            threading.Thread(target=self._run_periodically, args=(task,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._subscription.close()

    @property
    def is_healthy(self) -> bool:
        """Whether the jobs have been listed and the last health check reached the ledger."""
        return self._is_ledger_reachable and self._subscription.is_subscribed

    def list_jobs(self) -> list[MirroredJob]:
        """Return all jobs. Raise `Unavailable` if the ledger has not listed them after `_SUBSCRIBE_TIMEOUT_SECONDS`."""
        try:
            self._subscription.wait_until_subscribed(_SUBSCRIBE_TIMEOUT_SECONDS)
        except Unavailable as error:
            raise Unavailable("The gateway has not reached the ledger yet. Check that the network is up.") from error
        for job_name in list(self._unloaded_names):
            with suppress(Refused):
                self.get_job(job_name)
        return list(self._jobs.values())

    def get_job(self, job_name: str) -> MirroredJob:
        """Return a job, querying the ledger if it is not mirrored yet. Raise `Refused` if it does not exist."""
        if job_name not in self._jobs:
            self._jobs.setdefault(job_name, MirroredJob(Contract(self._client, job_name), self._store, self._cache))
        return self._jobs[job_name]

    def enqueue_event(self, event: GatewayEvent) -> None:
        """Schedule `event` to be published after its job has been refreshed."""
        self._pending_events.append(event)

    def _queue_jobs(self) -> None:
        self._unloaded_names = dict.fromkeys(list_jobs(self._client))
        for job_name in list(self._jobs):  # A request read these, possibly before the subscription's start block.
            self.enqueue_event(GatewayEvent(name="Loaded", job_name=job_name))

    def _handle_ledger_event(self, event: JobEvent) -> None:
        self.enqueue_event(GatewayEvent(name=event.name, job_name=event.job_name, round_number=event.round_number))

    def _run_periodically(self, task: Callable[[], float]) -> None:
        """Call `task` until the mirror stops. `task` returns the delay in seconds before its next call."""
        delay_seconds, is_failing = 0.0, False
        while not self._stopped.wait(delay_seconds):
            try:
                delay_seconds, is_failing = task(), False
            except Exception as error:
                if not is_failing and not self._stopped.is_set():
                    logger.warning(
                        "Cannot read the ledger; retrying: %s", error, exc_info=not isinstance(error, JobError)
                    )
                delay_seconds, is_failing = _ERROR_BACKOFF_SECONDS, True

    def _apply_events(self) -> float:
        """Refresh the jobs that have pending events, load a slice of the other jobs, then publish the events."""
        # The events stay queued until they are applied, so a failed query loses none.
        events = [self._pending_events[index] for index in range(len(self._pending_events))]
        changed_names = dict.fromkeys(event.job_name for event in events)
        for job_name in changed_names:
            self._refresh_job(job_name)
        for event in events:
            if event.job_name in self._jobs:
                self._jobs[event.job_name].history.invalidate_round(event.round_number)
        loaded_names = [*filter(self._load_next_rounds, changed_names), *self._load_background_slice()]
        new_events = [self._pending_events.popleft() for _ in events]
        new_events += [GatewayEvent(name="Loaded", job_name=name) for name in loaded_names if name not in changed_names]
        event_count, recent_events = self.published_events
        self.published_events = event_count + len(new_events), (recent_events + new_events)[-_MAX_RECENT_EVENTS:]
        has_backlog = any(
            job.history.round_count < job.snapshot.summary.final_round_count
            for job in filter(None, map(self._jobs.get, loaded_names))
        )
        return 0 if has_backlog or self._background_queue else _REFRESH_INTERVAL_SECONDS

    def _load_background_slice(self) -> list[str]:
        """Load one page of each job in rotation, for `_BACKGROUND_SLICE_SECONDS`. Return the names that gained data."""
        queue, end_time, loaded_names = self._background_queue, time.monotonic() + _BACKGROUND_SLICE_SECONDS, []
        if not queue:
            queue.extend(self._unloaded_names | dict.fromkeys(list(self._jobs)))
        while queue and time.monotonic() < end_time:
            if is_unloaded := (job_name := queue.popleft()) in self._unloaded_names:
                self._refresh_job(job_name)
            if self._load_next_rounds(job_name) or is_unloaded:
                loaded_names.append(job_name)
        return loaded_names

    def _refresh_job(self, job_name: str) -> None:
        with suppress(Refused):  # For example, a job in a storage format that the chaincode cannot read.
            self.get_job(job_name).refresh_snapshot()
        self._unloaded_names.pop(job_name, None)

    def _load_next_rounds(self, job_name: str) -> bool:
        return job_name in self._jobs and self._jobs[job_name].load_next_rounds()

    def _check_health(self) -> float:
        self.is_store_reachable = self._store.is_reachable()
        try:
            self._is_ledger_reachable = self._client.height(MAIN_CHANNEL, _HEALTH_CHECK_SECONDS) > 0
        except JobError:
            self._is_ledger_reachable = False
        return _HEALTH_CHECK_SECONDS if self._is_ledger_reachable else _REFRESH_INTERVAL_SECONDS
