"""Controls a network's supervisor from another process: starts it, extends its plan, lists and stops its processes.

The two sides communicate through files in the network's or organisation's directory. The plan file lists the
processes to run, and the status file those that were started. Both formats are shared with supervisors of earlier
releases, which may still be running.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

import psutil

from fedloom.common.errors import JobError
from fedloom.common.files import PRIVATE_UMASK, create_private_directory, open_private_file, write_atomically
from fedloom.common.retry import poll_until
from fedloom.network.directories import lock_directory

PLAN_FILE = "programs.json"
STATUS_FILE = "processes.json"
SUPERVISOR = "supervisor"
"""The supervisor's own process name."""
GRACE_SECONDS = 3
"""The time between SIGTERM and SIGKILL."""
_MARKER_VARIABLE = "FEDLOOM_PROCESS"


@dataclass(frozen=True)
class ProcessSpec:
    """An entry of the plan file: how to run one process."""

    name: str
    """The process name, which is also its working directory relative to the supervised directory."""
    command: list[str]
    environment: dict[str, str]
    restart_interval_seconds: float = 1
    """The minimum time between two starts."""
    port: int | None = None
    """A loopback port that the supervisor listens on and passes down, so connections queue while the process starts."""

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Build a spec from an object of the plan file."""
        return cls(values["name"], values["command"], values["environment"], values["pause"], values["port"])

    def to_json(self) -> dict[str, Any]:
        """Return the spec as an object of the plan file."""
        return {
            "name": self.name,
            "command": self.command,
            "environment": self.environment,
            "pause": self.restart_interval_seconds,
            "port": self.port,
        }

    @property
    def digest(self) -> str:
        """The SHA-256 by which the status file refers to this spec."""
        return sha256(json.dumps(self.to_json(), sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class ProcessStatus:
    """An entry of the status file: a process that the supervisor has started."""

    name: str
    pid: int | None
    """None while the process is not running."""
    restart_count: int
    spec_digest: str = ""

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Build a status from an object of the status file."""
        return cls(values["name"], values["pid"], values["restarts"], values.get("program", ""))

    def to_json(self) -> dict[str, Any]:
        """Return the status as an object of the status file."""
        return {"name": self.name, "pid": self.pid, "restarts": self.restart_count, "program": self.spec_digest}


def get_clean_environment() -> dict[str, str]:
    """Return this process's environment without the variables that would override Fabric's configuration files."""
    return {key: value for key, value in os.environ.items() if not key.startswith(("CORE_", "ORDERER_", "FABRIC_"))}


def get_log_file(directory: Path, name: str) -> Path:
    """Return the file that receives the standard output and error of the process `name`."""
    return directory / name / "output.log"


def spawn_process(
    directory: Path, spec: ProcessSpec, listener_descriptor: int | None = None
) -> subprocess.Popen[bytes]:
    """Start `spec` with a marker in its environment, which distinguishes it from a later process with the same pid."""
    working_directory = directory / spec.name
    create_private_directory(working_directory)
    environment = get_clean_environment() | spec.environment | {_MARKER_VARIABLE: str(working_directory)}
    if listener_descriptor is not None:
        environment["FEDLOOM_LISTEN_FD"] = str(listener_descriptor)
    with open_private_file(get_log_file(directory, spec.name), "ab") as log:
        return subprocess.Popen(
            spec.command,
            cwd=working_directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=() if listener_descriptor is None else (listener_descriptor,),
            umask=PRIVATE_UMASK,
            start_new_session=spec.name == SUPERVISOR,
        )


@contextmanager
def start_supervisor(directory: Path, specs: Sequence[ProcessSpec], detach: bool) -> Iterator[subprocess.Popen[bytes]]:
    """Start a supervisor with the plan `specs`, and yield its process.

    If the block raises, all processes are stopped. Otherwise they exit with the calling process, unless `detach`.
    """
    _write_plan(directory, specs)
    command = [sys.executable, "-m", "fedloom.network.plan_supervisor", str(directory), str(os.getpid())]
    supervisor = spawn_process(directory, ProcessSpec(SUPERVISOR, command, {}))
    threading.Thread(target=supervisor.wait, daemon=True).start()
    try:
        yield supervisor
        if detach:
            supervisor.send_signal(signal.SIGUSR1)
    except BaseException:
        supervisor.terminate()
        supervisor.wait()
        stop_processes(directory)
        raise


def read_plan(directory: Path) -> list[ProcessSpec]:
    """Read the plan file, which exists only from a start until the next stop."""
    return [ProcessSpec.from_json(values) for values in json.loads((directory / PLAN_FILE).read_bytes())]


def add_to_plan(directory: Path, specs: Sequence[ProcessSpec]) -> None:
    """Add `specs` to the plan, replacing entries with the same names.

    The supervisor applies the change at its next poll. `StartupMonitor.start_processes` also waits for that.
    """
    with lock_directory(directory / SUPERVISOR):
        _write_plan(directory, list({spec.name: spec for spec in (*read_plan(directory), *specs)}.values()))


def write_statuses(directory: Path, statuses: Sequence[ProcessStatus]) -> None:
    """Replace the status file. The supervisor's own entry must be the first of `statuses`."""
    write_atomically(directory / STATUS_FILE, json.dumps([status.to_json() for status in statuses]))


def list_processes(directory: Path) -> list[ProcessStatus]:
    """Return the processes of the latest start, the supervisor first."""
    return [
        status if _find_process(directory, status) else replace(status, pid=None)
        for status in _read_statuses(directory)
    ]


def require_started(directory: Path) -> None:
    """Raise `JobError` unless the supervisor has started every entry of the current plan."""
    started_digests = {status.spec_digest for status in _read_statuses(directory)}
    if pending_names := [spec.name for spec in read_plan(directory) if spec.digest not in started_digests]:
        raise JobError(f"{', '.join(pending_names)} did not start")


def is_supervised(directory: Path) -> bool:
    """Return whether the supervisor of `directory` is running."""
    return any(status.name == SUPERVISOR and _find_process(directory, status) for status in _read_statuses(directory))


def restart_process(directory: Path, name: str) -> None:
    """Stop the process `name`, which the supervisor then restarts. Raise `JobError` if it does not run that process."""
    statuses = [status for status in _read_statuses(directory) if status.name == name]
    if not statuses:
        raise JobError(f"The supervisor of {directory} does not run {name}.")
    _terminate_processes(directory, statuses, GRACE_SECONDS)


def stop_processes(directory: Path) -> None:
    """Stop the supervisor, then any process that outlived it, and delete the plan and status files."""
    _terminate_processes(directory, _read_statuses(directory)[:1], 2 * GRACE_SECONDS)
    _terminate_processes(directory, _read_statuses(directory), GRACE_SECONDS)
    for file_name in (STATUS_FILE, PLAN_FILE):
        (directory / file_name).unlink(missing_ok=True)


def _write_plan(directory: Path, specs: Sequence[ProcessSpec]) -> None:
    write_atomically(directory / PLAN_FILE, json.dumps([spec.to_json() for spec in specs]))


def _read_statuses(directory: Path) -> list[ProcessStatus]:
    try:
        return [ProcessStatus.from_json(values) for values in json.loads((directory / STATUS_FILE).read_bytes())]
    except FileNotFoundError:
        return []


def _find_process(directory: Path, status: ProcessStatus) -> psutil.Process | None:
    with suppress(psutil.Error):
        process = psutil.Process(status.pid)
        if process.environ().get(_MARKER_VARIABLE) == str(directory / status.name):
            return process
    return None


def _terminate_processes(directory: Path, statuses: Sequence[ProcessStatus], grace_seconds: float) -> None:
    targets = [process for status in statuses if (process := _find_process(directory, status))]
    for send_signal in (psutil.Process.terminate, psutil.Process.kill):
        for process in filter(_holds_resources, targets):
            with suppress(psutil.NoSuchProcess):
                send_signal(process)
                process.resume()  # A stopped process handles SIGTERM only after SIGCONT.
        poll_until(
            lambda: not any(map(_holds_resources, targets)), interval_seconds=0.01, timeout_seconds=grace_seconds
        )


def _holds_resources(process: psutil.Process) -> bool:
    """A zombie has released its ports and files once its last thread has exited, and may never be reaped."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False
