"""`python -m fedloom.network.plan_supervisor DIRECTORY OWNER_PID`: supervises the processes in DIRECTORY's plan file.

It stops them on SIGTERM or SIGINT, when DIRECTORY is moved or deleted, and when its owner (the parent process) exits
without having sent SIGUSR1. `fedloom.network.processes` starts and controls it.
"""

import os
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from fedloom.network import processes
from fedloom.network.ports import HOST
from fedloom.network.processes import SUPERVISOR, ProcessSpec, ProcessStatus
from fedloom.network.supervisor import ProcessHandle, RestartPolicy, Supervisor


class PlanSupervisor(Supervisor[ProcessSpec]):
    """Executes the commands of a plan file, restarts them without limit, and keeps the status file up to date."""

    def __init__(self, directory: Path, owner_pid: int) -> None:
        super().__init__(processes.GRACE_SECONDS)
        self._directory = directory
        self._owner_pid = owner_pid
        self._listeners: dict[int, socket.socket] = {}
        self._received_signals: set[int] = set()

    def run(self) -> None:
        """Install the signal handlers, then supervise."""
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(signal_number, lambda received, _: self._received_signals.add(received))
        super().run()

    def should_continue(self) -> bool:
        """Return whether none of the module docstring's stop conditions holds."""
        is_orphaned = os.getppid() != self._owner_pid and signal.SIGUSR1 not in self._received_signals
        if is_orphaned or self._received_signals - {signal.SIGUSR1}:
            return False
        # This path is the working directory, unless the network's directory was moved, deleted or replaced.
        expected_directory = self._directory / SUPERVISOR
        return expected_directory.exists() and expected_directory.samefile(".")

    def get_specs(self) -> dict[str, ProcessSpec]:
        """Read the plan file, which other processes may extend at any time."""
        return {spec.name: spec for spec in processes.read_plan(self._directory)}

    def get_restart_policy(self, spec: ProcessSpec) -> RestartPolicy:
        """Restart after any exit, at most once every `spec.restart_interval_seconds`."""
        return RestartPolicy(spec.restart_interval_seconds)

    def create_process(self, spec: ProcessSpec) -> ProcessHandle:
        """Execute `spec.command`, passing it the listening socket for `spec.port`."""
        return processes.spawn_process(self._directory, spec, self._get_listener_descriptor(spec.port))

    def on_start(self, name: str) -> None:
        """Rewrite the status file."""
        statuses = [ProcessStatus(SUPERVISOR, os.getpid(), 0)]
        for child in self.children.values():
            statuses.append(ProcessStatus(child.spec.name, child.handle.pid, child.restart_count, child.spec.digest))
        processes.write_statuses(self._directory, statuses)

    def on_exit(self, name: str, return_code: int) -> None:
        """Log the exit."""
        print(f"{time.ctime()}: {name} ended with status {return_code}", flush=True)

    def _get_listener_descriptor(self, port: int | None) -> int | None:
        """Return None if `port` is in use: the child then fails to bind it, and reports that in its own log."""
        if not port:
            return None
        if port not in self._listeners:
            with suppress(OSError):
                self._listeners[port] = socket.create_server((HOST, port))
        return self._listeners[port].fileno() if port in self._listeners else None


if __name__ == "__main__":
    PlanSupervisor(Path(sys.argv[1]), int(sys.argv[2])).run()
