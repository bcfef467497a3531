"""`python -m fedloom.experiments.hosting.launcher PACKAGE...`: forks and supervises the services of a hosted job.

It imports each PACKAGE, then reads one line from standard input: a JSON list of [package, configuration file] pairs.
Each service is a fork of this process, so torch is imported once and its memory is shared. This process reads no
private key. A service that is killed is restarted. All services stop when standard input is closed, or when one exits
with an error, which a restart would only repeat.
"""

import gc
import importlib
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

from fedloom.common.errors import JobError, UserError
from fedloom.common.files import open_private_file, write_atomically
from fedloom.common.processes import exit_with_parent
from fedloom.experiments.attacks import create_adversary
from fedloom.network.supervisor import ProcessFailedError, ProcessHandle, RestartPolicy, Supervisor
from fedloom.service.entry_point import run_program

_RESTART_POLICY = RestartPolicy(restart_after_error=False, max_restart_count=5, window_seconds=60)


@dataclass(frozen=True)
class HostedService:
    """One node or aggregator process of a hosted job: its import package and its configuration file."""

    package: str
    config: Path

    @property
    def log_file(self) -> Path:
        """The file that receives the service's standard output and error."""
        return self.config.with_suffix(".log")

    @property
    def pid_file(self) -> Path:
        """The file that holds the id of the service's latest process."""
        return self.config.with_suffix(".pid")

    def run_in_child(self) -> NoReturn:
        """Run the service in the current process, which must be a `multiprocessing` child. It exits with its parent."""
        with open_private_file(self.log_file, "ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        exit_with_parent()
        run_service = importlib.import_module(f"{self.package}.service").run_service
        run_program(partial(run_service, adversary_factory=create_adversary), self.config)


class _ForkedProcess:
    """Adapts a `multiprocessing` process to `ProcessHandle`."""

    def __init__(self, target: Callable[[], object]) -> None:
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")  # fork crashes on macOS
        self._process: BaseProcess = context.Process(target=target)  # type: ignore[attr-defined]
        self._process.start()
        assert self._process.pid
        self.pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float | None = None) -> None:
        self._process.join(timeout)

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()


class _ForkSupervisor(Supervisor[HostedService]):
    """Forks a fixed set of services, and supervises them until standard input is closed."""

    def __init__(self, services: Sequence[HostedService]) -> None:
        super().__init__(grace_seconds=0)
        self._services = {str(service.config): service for service in services}

    def should_continue(self) -> bool:
        return not wait([sys.stdin.fileno()], timeout=0)

    def get_specs(self) -> dict[str, HostedService]:
        return self._services

    def get_restart_policy(self, spec: HostedService) -> RestartPolicy:
        return _RESTART_POLICY

    def create_process(self, spec: HostedService) -> ProcessHandle:
        process = _ForkedProcess(spec.run_in_child)
        write_atomically(spec.pid_file, f"{process.pid}\n")
        return process


def supervise_services(services: Sequence[HostedService]) -> None:
    """Run `services` until standard input is closed. If one fails permanently, raise the last line of its log."""
    supervisor = _ForkSupervisor(services)
    try:
        supervisor.run()
    except ProcessFailedError as error:
        log_file = supervisor.children[error.process_name].spec.log_file
        last_line = "".join(log_file.read_text(errors="replace").splitlines()[-1:])
        if error.return_code == UserError.exit_code:
            raise UserError(last_line) from error
        raise JobError(
            f"A hosted service keeps failing (exit {error.return_code}): {last_line} Its log is {log_file}."
        ) from error


def main() -> NoReturn:
    """Import the packages in the arguments, then supervise the services listed on standard input."""
    try:
        for package in sys.argv[1:]:
            importlib.import_module(f"{package}.service")
        gc.freeze()  # Otherwise each fork's garbage collector would traverse, and so copy, the shared pages.
        entries = json.loads(sys.stdin.readline() or "[]")
        supervise_services([HostedService(package, Path(config)) for package, config in entries])
    except (UserError, JobError) as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(error.exit_code)
    os._exit(0)


if __name__ == "__main__":
    main()
