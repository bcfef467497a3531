"""The process supervisor: starts child processes, restarts those that exit, and stops them all at the end.

A subclass says which processes to run and how to create one. `plan_supervisor` executes the commands of a network's
plan file. `fedloom.experiments.hosting.launcher` forks the services of `fedloom run` after it has imported them.
"""

import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from fedloom.common.errors import JobError

SpecT = TypeVar("SpecT")

_POLL_INTERVAL_SECONDS = 0.1


class ProcessHandle(Protocol):
    """The part of the `subprocess.Popen` interface that the supervisor uses."""

    @property
    def pid(self) -> int:
        """The process id."""

    def poll(self) -> int | None:
        """Return the exit code, the negated number of the terminating signal, or None while the process runs."""

    def wait(self, timeout: float | None = None) -> object:
        """Wait up to `timeout` seconds for the exit. It may raise `subprocess.TimeoutExpired`."""

    def terminate(self) -> None:
        """Send SIGTERM, unless the process has exited."""

    def kill(self) -> None:
        """Send SIGKILL, unless the process has exited."""


@dataclass(frozen=True)
class RestartPolicy:
    """When a process that has exited is restarted. The default is always, at once."""

    min_interval_seconds: float = 0
    """The minimum time between two starts."""
    restart_after_error: bool = True
    """Whether to restart after a positive exit code, as opposed to a signal or exit code 0."""
    max_restart_count: int | None = None
    """The maximum number of restarts within `window_seconds`, or None for no limit."""
    window_seconds: float = 60


class ProcessFailedError(JobError):
    """A supervised process has exited, and its `RestartPolicy` allows no restart."""

    def __init__(self, process_name: str, return_code: int) -> None:
        super().__init__(f"{process_name} exited with code {return_code}, and its restart policy allows no restart.")
        self.process_name = process_name
        self.return_code = return_code


@dataclass(frozen=True)
class ChildProcess(Generic[SpecT]):
    """The latest process that was started for a spec."""

    spec: SpecT
    handle: ProcessHandle
    start_time: float
    restart_count: int = 0
    recent_restart_times: tuple[float, ...] = ()


class Supervisor(ABC, Generic[SpecT]):
    """Keeps one child process running for each spec that `get_specs` returns.

    On shutdown, children have `grace_seconds` between SIGTERM and SIGKILL. With 0, they only get SIGKILL.
    """

    def __init__(self, grace_seconds: float) -> None:
        self.children: dict[str, ChildProcess[SpecT]] = {}
        self._grace_seconds = grace_seconds

    @abstractmethod
    def should_continue(self) -> bool:
        """Return False to stop all children and return from `run`."""

    @abstractmethod
    def get_specs(self) -> Mapping[str, SpecT]:
        """Return the specs by process name. It is polled: a process whose spec has changed is killed and replaced."""

    @abstractmethod
    def get_restart_policy(self, spec: SpecT) -> RestartPolicy:
        """Return the restart policy of `spec`."""

    @abstractmethod
    def create_process(self, spec: SpecT) -> ProcessHandle:
        """Start a process for `spec`."""

    def on_start(self, name: str) -> None:
        """Called after each start or restart, once `children[name]` is the new process."""

    def on_exit(self, name: str, return_code: int) -> None:
        """Called for a process that has exited, just before its restart."""

    def run(self) -> None:
        """Supervise while `should_continue`, or until a `ProcessFailedError`. No child outlives this call."""
        try:
            while self.should_continue():
                for name, spec in self.get_specs().items():
                    self._reconcile_process(name, spec)
                time.sleep(_POLL_INTERVAL_SECONDS)
        finally:
            self._stop_children()

    def _reconcile_process(self, name: str, spec: SpecT) -> None:
        child = self.children.get(name)
        if child is None:
            self._start_child(name, spec)
        elif child.spec != spec:
            child.handle.kill()
            child.handle.wait()
            self._start_child(name, spec)
        elif (return_code := child.handle.poll()) is not None:
            self._restart_child(name, child, return_code)

    def _restart_child(self, name: str, child: ChildProcess[SpecT], return_code: int) -> None:
        policy, now = self.get_restart_policy(child.spec), time.monotonic()
        restart_times = tuple(past for past in child.recent_restart_times if now - past < policy.window_seconds)
        is_at_limit = policy.max_restart_count is not None and len(restart_times) >= policy.max_restart_count
        if is_at_limit or (return_code > 0 and not policy.restart_after_error):
            raise ProcessFailedError(name, return_code)
        if now - child.start_time >= policy.min_interval_seconds:
            self.on_exit(name, return_code)
            self._start_child(name, child.spec, child.restart_count + 1, (*restart_times, now))

    def _start_child(
        self, name: str, spec: SpecT, restart_count: int = 0, restart_times: tuple[float, ...] = ()
    ) -> None:
        handle = self.create_process(spec)
        self.children[name] = ChildProcess(spec, handle, time.monotonic(), restart_count, restart_times)
        self.on_start(name)

    def _stop_children(self) -> None:
        handles = [child.handle for child in self.children.values()]
        if self._grace_seconds:
            for handle in handles:
                handle.terminate()
            deadline = time.monotonic() + self._grace_seconds
            for handle in handles:
                with suppress(subprocess.TimeoutExpired):
                    handle.wait(max(0, deadline - time.monotonic()))
        for handle in handles:
            handle.kill()
        for handle in handles:
            handle.wait()
