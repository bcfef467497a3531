"""Probes TCP ports, and reserves blocks of free loopback ports."""

import random
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedloom.common.errors import UserError
from fedloom.network.directories import get_cache_directory

HOST = "127.0.0.1"
_BLOCK_SIZE = 32
# Below the ephemeral port ranges of Linux and macOS, and above Ray's ports.
_BLOCK_STARTS = range(20_000, 30_000, _BLOCK_SIZE)


def is_free(port: int, host: str = HOST) -> bool:
    """Return whether `port` can be bound on `host`."""
    with suppress(OSError), socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((host, port))
        return True
    return False


def require_free(required_ports: Iterable[int], owner: str, host: str = HOST) -> None:
    """Raise `UserError` if any of `required_ports` is in use on `host`. `owner` is the subject of the message."""
    if busy_ports := [str(port) for port in required_ports if not is_free(port, host)]:
        raise UserError(
            f"{owner} keeps the ports it was created with, but {', '.join(busy_ports)} is in use. "
            "Stop the process or the other network that has bound it, and retry."
        )


def is_listening(port: int) -> bool:
    """Return whether `port` accepts a connection on loopback."""
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((HOST, port)) == 0


@contextmanager
def reserve_block() -> Iterator[range]:
    """Yield a range of free ports. The port before it stays bound meanwhile, so no other caller gets the same block.

    Blocks are tried in rotation, because a stopped network needs its block again when it resumes.
    """
    shuffled_starts = random.SystemRandom().sample(_BLOCK_STARTS, len(_BLOCK_STARTS))
    for first_port in sorted(shuffled_starts, key=_get_attempt_time):
        _record_attempt(first_port)  # Also for a block in use, which would otherwise come first once it is released.
        with socket.socket() as reservation:
            try:
                reservation.bind((HOST, first_port))
            except OSError:
                continue
            ports = range(first_port + 1, first_port + _BLOCK_SIZE)
            if all(map(is_free, ports)):
                yield ports
                return
    raise UserError(
        f"No {_BLOCK_SIZE} consecutive ports are free on {HOST} "
        f"between {_BLOCK_STARTS.start} and {_BLOCK_STARTS.stop}. Stop a network that you no longer need."
    )


def _get_marker_file(first_port: int) -> Path:
    """Return the file whose modification time is the last attempt to reserve the block at `first_port`."""
    return get_cache_directory() / "ports" / str(first_port)


def _get_attempt_time(first_port: int) -> int:
    with suppress(OSError):
        return _get_marker_file(first_port).stat().st_mtime_ns
    return 0


def _record_attempt(first_port: int) -> None:
    marker_file = _get_marker_file(first_port)
    with suppress(OSError):  # Without a writable cache, the order is random.
        marker_file.parent.mkdir(parents=True, exist_ok=True)
        marker_file.touch()
