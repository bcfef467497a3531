"""Device selection, and the thread and seed settings that make torch deterministic."""

import ctypes
import platform
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from fedloom.common.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def select_device(name: str) -> torch.device:
    """Return the device called `name`, if it exists. `auto` is a CUDA GPU if there is one, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    device_counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if (device.index or 0) >= device_counts.get(device.type, 1):
        raise UserError(f'device is "{name}", but torch finds no such device here. Set device to "auto" or "cpu".')
    return device


def retain_freed_memory() -> None:
    """Stop glibc from returning freed activations to the kernel, which costs page faults in every training step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Run torch and NumPy's BLAS on `thread_count` threads inside the block.

    The last bits of a floating-point sum depend on the thread count, and idle BLAS threads spin on the training cores.
    """
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        with threadpool_limits(thread_count, "blas"):
            yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def seed_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and `random` inside the block, and restore their state afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    was_deterministic = torch.backends.cudnn.deterministic
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.backends.cudnn.deterministic = True
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            torch.backends.cudnn.deterministic = was_deterministic
