"""Controls the launcher process, which forks and supervises a hosted job's nodes and aggregators."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from fedloom.common.errors import JobError, UserError
from fedloom.experiments.hosting.launcher import HostedService


class ServiceGroup:
    """A context manager for the services of a hosted job, which never outlive the calling process.

    The constructor starts the launcher, so that its imports overlap with the caller's preparation of the job.
    """

    def __init__(self) -> None:
        self._services: Sequence[HostedService] = ()
        self._launcher_output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._launcher = subprocess.Popen(
            # -P prevents a module in the user's working directory from shadowing an installed one.
            [sys.executable, "-P", "-m", "fedloom.experiments.hosting.launcher", "fedloom_aggregator", "fedloom_node"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self._launcher_output,
            stderr=self._launcher_output,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_services()
        self._launcher_output.close()

    def start_services(self, services: Sequence[HostedService]) -> None:
        """Send `services` to the launcher and return at once. It can be called only once."""
        assert self._launcher.stdin
        self._services = services
        line = json.dumps([(service.package, str(service.config)) for service in services]) + "\n"
        with suppress(BrokenPipeError):  # The launcher has exited, and `raise_if_failed` reports the cause.
            self._launcher.stdin.write(line.encode())

    def raise_if_failed(self) -> None:
        """Raise the launcher's error if it has exited, which it does when a service fails permanently."""
        if (return_code := self._launcher.poll()) is not None:
            self._launcher_output.seek(0)
            last_line = "".join(self._launcher_output.read().splitlines()[-1:])
            if return_code == UserError.exit_code:
                raise UserError(last_line)
            raise JobError(last_line or "The hosted services were stopped. The same command resumes the job.")

    def stop_services(self) -> None:
        """Kill the launcher and all services, and delete their pid files. It is idempotent."""
        if self._launcher.stdin and not self._launcher.stdin.closed:
            with self._launcher, suppress(ProcessLookupError):
                os.killpg(self._launcher.pid, signal.SIGKILL)
            for service in self._services:
                service.pid_file.unlink(missing_ok=True)
