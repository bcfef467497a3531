"""Starting Ray on this machine, or joining a cluster."""

import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import node, ray_constants

from fedloom.common import processes
from fedloom.common.errors import JobError, UserError
from fedloom.common.files import copy_private_file
from fedloom.job import Job

_RAY_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, 0 keeps Ray to loopback on every system
    "RAY_USAGE_STATS_ENABLED": "0",
    "OMP_NUM_THREADS": "1",
    # A node's first call to its own object store comes too early, and Ray would wait a second before the next.
    "RAY_raylet_client_connect_timeout_milliseconds": "20",
    "RAY_raylet_client_num_connect_attempts": "1000",
}


@contextmanager
def isolate_ray() -> Iterator[None]:
    """Make Ray nodes that start inside the block listen only on loopback, and contact no other host.

    Even with the dashboard and usage statistics off, Ray's API server queries the cloud metadata addresses.
    Ray has no setting for that, so the server is not started, nor are two monitors that a sweep does not use.
    """
    disabled_methods: dict[str, Any] = dict.fromkeys(
        ("start_api_server", "start_monitor", "start_log_monitor"), lambda *_, **__: None
    )
    with (
        patch.dict(os.environ, _RAY_ENVIRONMENT),
        patch.multiple(ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False),
        patch.multiple(node.Node, **disabled_methods),
    ):
        yield


@contextmanager
def connect_to_ray(address: str | None, jobs: Sequence[Job], workers: int | None) -> Iterator[None]:
    """Join the Ray cluster at `address` inside the block, or start a local Ray for `jobs` if it is None."""
    if ray.is_initialized():
        raise UserError("This process is connected to Ray already. Call ray.shutdown(), and pass the address instead.")
    try:
        if address is None:
            with _defer_signals():
                _start_local_ray(min(workers or processes.get_cpu_count(), len(jobs)))
        else:
            _join_cluster(address, jobs)
        yield
    finally:
        with _defer_signals():
            ray.shutdown()


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Defer SIGINT and SIGTERM, since a half-started Ray cannot be stopped. Also undo Ray's own signal handlers."""
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    pending_signals: list[int] = []
    handlers = {
        number: signal.signal(number, lambda received, _: pending_signals.append(received)) for number in signal_numbers
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if pending_signals:
        signal.raise_signal(pending_signals[0])


def _start_local_ray(cpu_count: int) -> None:
    try:
        with isolate_ray():
            ray.init(
                "local",
                num_cpus=cpu_count,
                include_dashboard=False,
                object_store_memory=100 << 20,
                logging_level=logging.ERROR,
                log_to_driver=False,
                _system_config={"preload_python_modules": ["fedloom.experiments.simulation"]},
            )
    except Exception as error:  # Ray raises a bare Exception when its start times out.
        raise JobError(f"Ray did not start ({str(error).rstrip('.')}). Run the sweep again.") from error


def _join_cluster(address: str, jobs: Sequence[Job]) -> None:
    for job in jobs:
        if job.model.start and not Path(job.model.start).expanduser().is_absolute():
            raise UserError("On a cluster, each machine reads model.start from its own disk. Give an absolute path.")
    with ExitStack() as stack:
        try:
            if address == "auto" or _probe_address(address):
                stack.enter_context(isolate_ray())
            runtime_env = _stage_code(jobs, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise UserError(
                f"Cannot join a Ray cluster at {address} ({str(error).rstrip('.')}). Give its head's HOST:PORT, and "
                "run the sweep on one of its machines."
            ) from error


def _probe_address(address: str) -> bool:
    """Connect once, since Ray would retry for minutes, and return whether `address` is on loopback."""
    parts = urlsplit(f"//{address}")
    if not parts.hostname or not parts.port or parts.path:
        raise ValueError("it is not HOST:PORT")
    with socket.create_connection((parts.hostname, parts.port), timeout=5) as connection:
        return connection.getpeername()[0] in ("127.0.0.1", "::1")


def _stage_code(jobs: Sequence[Job], staging_directory: Path) -> dict[str, str] | None:
    """Copy the user's code to `staging_directory`, and return the Ray runtime environment that uploads it.

    Only Python files are copied: those of the working directory, and of the packages in it that the jobs name.
    """
    references = {reference for job in jobs for reference in job.plugin_references}
    packages = {Path(reference.partition(":")[0].partition(".")[0]) for reference in references}
    files = (
        [*Path().glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))] if references else []
    )
    for file in files:
        copy_private_file(file, staging_directory / file)
    return {"working_dir": str(staging_directory)} if files else None
