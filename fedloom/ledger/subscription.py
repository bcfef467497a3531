"""A background subscription to the contract's events, with reconnection, a checkpoint and backoff."""

import json
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

from tenacity import RetryCallState, Retrying, wait_exponential

from fedloom.common.errors import JobError
from fedloom.common.retry import get_last_error
from fedloom.ledger.client import Client, Commit, Event, EventStream
from fedloom.ledger.errors import Unavailable

T = TypeVar("T")

log = logging.getLogger("fedloom")

_SUBSCRIBE_TIMEOUT_SECONDS = 10
_BACKOFF = wait_exponential(multiplier=0.1, max=1)


@dataclass(frozen=True)
class JobEvent:
    """A committed call of the contract. `name` is the chaincode function; `round_number` is 0 if it takes no round."""

    name: str
    job_name: str
    round_number: int
    commit: Commit


class Subscription:
    """Calls `on_event` for every event on `channels`, once and in ledger order, from one daemon thread per channel.

    `on_subscribed` runs once, after the start block of every channel is fixed and before the first event, so state
    that it reads plus the events miss nothing. A query through `client` in or after `on_event` sees that event.

    If subscribing, a stream or a callback raises, `on_error` gets the exception and the step is retried with backoff
    until the subscription or `client` is closed. By default the first of consecutive errors is logged. An outage
    after subscribing is not an error: the streams reconnect and resume at their checkpoints.
    """

    def __init__(
        self,
        client: Client,
        channels: Sequence[str],
        on_event: Callable[[JobEvent], object],
        *,
        on_subscribed: Callable[[], object] | None = None,
        on_error: Callable[[Exception], object] | None = None,
    ) -> None:
        self._client, self._channels = client, channels
        self._on_event, self._on_subscribed, self._on_error = on_event, on_subscribed, on_error
        self._streams: list[EventStream] = []
        self._closed = threading.Event()
        self._state_changed = threading.Condition()
        self._is_subscribed = False
        self._last_error: Exception = Unavailable("The ledger has not answered yet. Check that the network is up.")

    def __enter__(self) -> Self:
        self.start_delivery()
        try:
            self.wait_until_subscribed(_SUBSCRIBE_TIMEOUT_SECONDS)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_subscribed(self) -> bool:
        """Whether the start blocks are fixed and `on_subscribed` has returned."""
        return self._is_subscribed

    def start_delivery(self) -> None:
        """Subscribe in the background. This returns at once, whether or not the ledger is up."""
        threading.Thread(target=self._subscribe_and_deliver, name="subscription", daemon=True).start()

    def wait_until_subscribed(self, timeout_seconds: float) -> None:
        """Wait for `is_subscribed`. Raise the last error after `timeout_seconds`, or at once if not Unavailable."""
        with self._state_changed:
            self._state_changed.wait_for(
                lambda: self._is_subscribed or not isinstance(self._last_error, Unavailable), timeout_seconds
            )
            if not self._is_subscribed:
                raise self._last_error.with_traceback(None)

    def close(self) -> None:
        """Stop delivering events. A callback that is running is not interrupted."""
        self._closed.set()
        for stream in self._streams:
            stream.close()

    def _subscribe_and_deliver(self) -> None:
        for channel in self._channels:
            if (stream := self._retry_until_closed(partial(self._client.events, channel))) is not None:
                self._streams.append(stream)
        if self._on_subscribed:
            self._retry_until_closed(self._on_subscribed)
        if self._is_closed():
            return
        with self._state_changed:
            self._is_subscribed = True
            self._state_changed.notify_all()
        for stream in self._streams:
            threading.Thread(target=self._deliver_events, args=(stream,), name="subscription", daemon=True).start()

    def _deliver_events(self, stream: EventStream) -> None:
        while event := self._retry_until_closed(lambda: next(stream, None)):
            try:
                job_event = _parse_event(event)
            except (ValueError, LookupError, TypeError):  # Forged by a majority of endorsers. A retry cannot help.
                log.warning("Skipping the event of transaction %s: its payload is malformed.", event.transaction_id)
            else:
                self._retry_until_closed(partial(self._on_event, job_event))

    def _retry_until_closed(self, operation: Callable[[], T]) -> T | None:
        """Return the result of `operation`, or None if the subscription is closed before it succeeds."""
        return Retrying(
            wait=_BACKOFF,
            sleep=self._sleep_unless_closed,
            stop=lambda _: self._is_closed(),
            before_sleep=self._report_error,
            retry_error_callback=lambda _: None,
        )(lambda: None if self._is_closed() else operation())

    def _sleep_unless_closed(self, seconds: float) -> None:
        self._closed.wait(seconds)

    def _report_error(self, state: RetryCallState) -> None:
        error = get_last_error(state)
        with self._state_changed:
            self._last_error = error
            self._state_changed.notify_all()
        if self._on_error:
            self._on_error(error)
        elif state.attempt_number == 1:
            traceback_source = None if isinstance(error, JobError) else error
            log.warning("Cannot read the ledger, and keep trying: %s", error, exc_info=traceback_source)

    def _is_closed(self) -> bool:
        return self._closed.is_set() or self._client.peers.closed


def _parse_event(event: Event) -> JobEvent:
    payload = json.loads(event.payload)
    return JobEvent(event.name, str(payload["job"]), int(payload["round"]), event.commit)
