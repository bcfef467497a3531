"""Polling and retrying with a timeout, on tenacity.

Loops that need backoff, jitter or a stop condition of their own build a `tenacity.Retrying` themselves.
"""

from collections.abc import Callable
from typing import TypeVar

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    retry_if_result,
    stop_after_delay,
    stop_never,
    wait_fixed,
)
from tenacity.stop import stop_base

T = TypeVar("T")


def poll_until(probe: Callable[[], T], *, interval_seconds: float, timeout_seconds: float | None = None) -> T:
    """Call `probe` until its result is truthy and return it. After `timeout_seconds`, return the last falsy result."""
    return Retrying(
        retry=retry_if_result(lambda result: not result),
        wait=wait_fixed(interval_seconds),
        stop=_build_stop_condition(timeout_seconds),
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )(probe)


def retry_call(
    operation: Callable[[], T],
    error_types: type[Exception] | tuple[type[Exception], ...],
    *,
    interval_seconds: float,
    timeout_seconds: float | None = None,
) -> T:
    """Call `operation` until it raises none of `error_types`. After `timeout_seconds`, raise its last error."""
    return Retrying(
        retry=retry_if_exception_type(error_types),
        wait=wait_fixed(interval_seconds),
        stop=_build_stop_condition(timeout_seconds),
        reraise=True,
    )(operation)


def get_last_error(retry_state: RetryCallState) -> Exception:
    """Return the exception of the failed attempt that a tenacity callback is called for."""
    error = retry_state.outcome.exception() if retry_state.outcome else None
    assert isinstance(error, Exception)
    return error


def _build_stop_condition(timeout_seconds: float | None) -> stop_base:
    return stop_never if timeout_seconds is None else stop_after_delay(timeout_seconds)
