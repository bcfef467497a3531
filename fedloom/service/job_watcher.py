"""The event loop of a node or an aggregator: one thread for each job, woken by ledger events.

A job's thread queries the job's status and passes it to a `JobHandler`, which performs the action that is due. A
handler keeps no state that the ledger and the store cannot rebuild, so the recovery from a crash, a missed event and
a failed call is the same: query the status again.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection
from contextlib import closing
from queue import SimpleQueue
from typing import Protocol

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    retry_if_not_exception_type,
    retry_never,
    wait_fixed,
)

from fedloom.common.errors import JobError, UserError
from fedloom.common.processes import get_cpu_count
from fedloom.common.retry import get_last_error
from fedloom.ledger.client import Client
from fedloom.ledger.contract import Contract, list_jobs
from fedloom.ledger.errors import AccessDenied, Refused, Unavailable
from fedloom.ledger.profile import MAIN_CHANNEL, POOL_CHANNEL
from fedloom.ledger.records import JobRecord, JobStatus
from fedloom.ledger.subscription import JobEvent, Subscription
from fedloom.service.config import ServiceConfig
from fedloom.service.event_filter import EventFilter
from fedloom.training import devices

log = logging.getLogger("fedloom")

IDLE_SECONDS = 30.0
"""The interval between status queries while a handler waits only for events."""

_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.02, 1.0
_WARNING_BACKOFF_SECONDS = 0.5
"""Failures are logged once the backoff exceeds this, so a transient one is not."""
_CONNECT_TIMEOUT_SECONDS = 10
_JOB_RETRY_SECONDS = 60


class JobHandler(Protocol):
    """A service's part in one job."""

    def handle_status(self, status: JobStatus) -> float | None:
        """Perform the action that is due at `status`.

        Return the maximum seconds to wait for events before the next call, or None if the job needs no further call.
        """


HandlerFactory = Callable[[Contract, JobRecord], JobHandler | None]
"""Creates the handler for a started job of which the organisation is a member, or returns None to skip the job."""


class JobWatcher:
    """Subscribes to the ledger's events, and runs a `JobHandler` for each job in a thread of its own.

    Events that are named in `ignored_events` wake no thread. `on_event` receives every event.
    """

    def __init__(
        self,
        client: Client,
        config: ServiceConfig,
        create_handler: HandlerFactory,
        ignored_events: Collection[str] = (),
        on_event: Callable[[JobEvent], object] | None = None,
    ) -> None:
        self._client = client
        self._config = config
        self._create_handler = create_handler
        self._ignored_events = ignored_events
        self._on_event = on_event
        self._event_filters: dict[str, EventFilter] = {}
        self._lock = threading.Lock()
        self._fatal_errors: SimpleQueue[BaseException] = SimpleQueue()

    def run_forever(self) -> None:
        """Serve jobs until interrupted, or raise the first fatal error of any thread.

        Raise UserError if the ledger is unreachable for the first `_CONNECT_TIMEOUT_SECONDS`.
        """
        devices.retain_freed_memory()
        subscription = Subscription(
            self._client,
            (MAIN_CHANNEL, POOL_CHANNEL),
            self._handle_event,
            on_subscribed=self._watch_existing_jobs,
            on_error=self._handle_subscription_error,
        )
        subscription.start_delivery()
        with closing(subscription):
            try:
                subscription.wait_until_subscribed(_CONNECT_TIMEOUT_SECONDS)
            except Unavailable as error:
                raise UserError(str(error)) from error
            raise self._fatal_errors.get()

    def _watch_existing_jobs(self) -> None:
        for job_name in self._config.jobs or list_jobs(self._client):
            self._watch_job(job_name)

    def _handle_event(self, event: JobEvent) -> None:
        if self._on_event:
            self._on_event(event)
        is_served = not self._config.jobs or event.job_name in self._config.jobs
        if is_served and event.name not in self._ignored_events:
            self._watch_job(event.job_name).record_event(event.name, event.round_number)

    def _handle_subscription_error(self, error: Exception) -> None:
        if not isinstance(error, Unavailable):
            self._fatal_errors.put(error)

    def _watch_job(self, job_name: str) -> EventFilter:
        """Start the job's thread unless it has been started, and return the event filter that wakes it."""
        with self._lock:
            if job_name not in self._event_filters:
                event_filter = self._event_filters[job_name] = EventFilter()
                contract = Contract(self._client, job_name)
                threading.Thread(target=self._serve_job, args=(contract, event_filter), daemon=True).start()
            return self._event_filters[job_name]

    def _serve_job(self, contract: Contract, event_filter: EventFilter) -> None:
        """Run one job's loop to its end.

        With `config.jobs` set, an error is fatal to the service, and `AccessDenied` always is. Otherwise it affects no
        other job, and the loop restarts every `_JOB_RETRY_SECONDS`, in case the operator has supplied a missing file.
        """
        last_logged_error = ""

        def log_new_error(retry_state: RetryCallState) -> None:
            nonlocal last_logged_error
            error = get_last_error(retry_state)
            if repr(error) != last_logged_error:
                last_logged_error = repr(error)
                traceback = None if isinstance(error, UserError) else error
                log.error("Job %s is suspended: %s", contract.job_name, error, exc_info=traceback)

        is_recoverable = retry_if_exception_type(Exception) & retry_if_not_exception_type(AccessDenied)
        try:
            for attempt in Retrying(
                retry=retry_never if self._config.jobs else is_recoverable,
                wait=wait_fixed(_JOB_RETRY_SECONDS),
                before_sleep=log_new_error,
            ):
                with attempt, devices.limit_threads(self._config.threads or get_cpu_count()):
                    _run_job_loop(_PendingJobHandler(contract, self._create_handler), contract, event_filter)
        except BaseException as error:
            self._fatal_errors.put(error)


class _PendingJobHandler:
    """Waits for a proposed job to start, and then delegates to the handler from `create_handler`.

    In an aggregator whose organisation approved the job, it also sends `Start` once the job is ready.
    """

    def __init__(self, contract: Contract, create_handler: HandlerFactory) -> None:
        self._contract = contract
        self._create_handler = create_handler
        self._handler: JobHandler | None = None

    def handle_status(self, status: JobStatus) -> float | None:
        """Implement `JobHandler`."""
        job, contract = status.job, self._contract
        if not self._handler and contract.organisation in job.members:
            self._handler = self._create_handler(contract, contract.get_job())
        if self._handler:
            return self._handler.handle_status(status)
        is_aggregator = contract.client.profile.connection.role == "aggregator"
        if job.phase == "ready" and is_aggregator and contract.organisation in job.approvals:
            contract.start_job()
        return IDLE_SECONDS if job.phase in ("proposed", "ready") else None


def _run_job_loop(handler: JobHandler, contract: Contract, event_filter: EventFilter) -> None:
    """Pass the job's status to `handler` until it returns None.

    After a ledger, store or disk error the next attempt follows an exponential backoff, which events cut short.
    """
    backoff_seconds, next_warning_at, job_exists = _INITIAL_BACKOFF_SECONDS, 0.0, False
    while True:
        event_filter.clear_events()
        status = None
        try:
            status = contract.get_status()
            job_exists = True
            wait_seconds = handler.handle_status(status)
            backoff_seconds = _INITIAL_BACKOFF_SECONDS
        except AccessDenied:
            raise
        except (JobError, OSError) as error:
            wait_seconds = backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
            if isinstance(error, Refused) and error.code == "missing" and not job_exists:
                wait_seconds = IDLE_SECONDS  # A job in `config.jobs` has not been proposed yet.
            elif backoff_seconds > _WARNING_BACKOFF_SECONDS and time.monotonic() > next_warning_at:
                log.warning("Job %s, retrying: %s", contract.job_name, error)
                next_warning_at = time.monotonic() + IDLE_SECONDS
        if wait_seconds is None:
            return
        event_filter.wait_for_progress(wait_seconds, status)
