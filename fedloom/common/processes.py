"""Utilities for child processes: the CPU count, and termination together with the parent."""

import multiprocessing
import os
import signal
import threading
from multiprocessing.connection import Connection, wait


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def exit_with_parent(stop_connection: Connection | None = None) -> None:
    """Make this child process ignore SIGINT, and exit immediately when its parent exits.

    It also exits when the parent writes to `stop_connection`.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent

    def wait_and_exit() -> None:
        wait([parent.sentinel, *([stop_connection] if stop_connection else [])])
        os._exit(0)

    threading.Thread(target=wait_and_exit, daemon=True).start()
