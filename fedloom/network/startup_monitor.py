"""Retries the steps of a network's startup, and fails early if one of its processes exits."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from subprocess import Popen
from typing import TypeVar

from tenacity import RetryError, Retrying, retry_if_exception_type, wait_fixed

from fedloom.common.errors import JobError
from fedloom.network import processes
from fedloom.network.ports import is_listening

_ItemT = TypeVar("_ItemT")
_TIMEOUT_SECONDS = 120
_RETRY_INTERVAL_SECONDS = 0.05


class StartupMonitor:
    """Retries the steps of one startup or upgrade under a common deadline.

    If `supervisor` is given, it must have just been started: any exit of it or of its children fails the startup.
    """

    def __init__(self, directory: Path, supervisor: Popen[bytes] | None = None) -> None:
        self._directory = directory
        self._supervisor = supervisor
        self._deadline = time.monotonic() + _TIMEOUT_SECONDS

    def retry_step(self, step: Callable[[], object]) -> None:
        """Call `step` until it raises no `JobError`."""
        retrying = Retrying(
            retry=retry_if_exception_type(JobError),
            after=lambda _: self._raise_if_process_exited(),
            stop=lambda _: time.monotonic() > self._deadline,
            wait=wait_fixed(_RETRY_INTERVAL_SECONDS),
        )
        try:
            retrying(step)
        except RetryError as timeout:
            last_error = timeout.last_attempt.exception()
            raise JobError(
                f"The network in {self._directory} was not ready within {_TIMEOUT_SECONDS} s: {last_error}\n"
                "See output.log in each process's directory."
            ) from last_error

    def run_concurrently(self, task: Callable[[_ItemT], object], items: Iterable[_ItemT]) -> None:
        """Run `task` on all `items` in threads. The first failure, or an interrupt, cancels the others' retries."""
        with ThreadPoolExecutor(max_workers=32) as executor:
            try:
                for future in as_completed([executor.submit(task, item) for item in items]):
                    future.result()
            except BaseException:
                self._deadline = 0
                raise

    def start_processes(self, specs: Sequence[processes.ProcessSpec]) -> None:
        """Add `specs` to the plan, and wait until they have started and the processes they replace have exited."""
        processes.add_to_plan(self._directory, specs)
        self.retry_step(partial(processes.require_started, self._directory))

    def wait_until_listening(self, ports: Iterable[int]) -> None:
        """Wait until each of `ports` accepts connections on loopback."""
        for port in ports:
            self.retry_step(partial(_require_listener, port))

    def _raise_if_process_exited(self) -> None:
        if self._supervisor is None:
            return
        exited_names = [status.name for status in processes.list_processes(self._directory) if status.restart_count]
        if self._supervisor.returncode is not None:
            exited_names.append(processes.SUPERVISOR)
        if exited_names:
            name = exited_names[0]
            log_file = processes.get_log_file(self._directory, name)
            last_lines = "\n".join(log_file.read_text(errors="replace").splitlines()[-5:])
            raise JobError(f"{name} exited while the network was starting. {log_file} ends with:\n{last_lines}")


def _require_listener(port: int) -> None:
    if not is_listening(port):
        raise JobError(f"nothing listens on port {port}")
