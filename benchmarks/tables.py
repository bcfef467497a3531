"""Prints benchmark results as Markdown tables."""

import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from fedloom.common.processes import get_cpu_count


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `title`, the CPU's name and a Markdown table."""
    print(f"{title}\nProcessor: {_get_processor_name()}, {get_cpu_count()} cores.\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()


def format_spread(seconds: Sequence[float]) -> str:
    """Format the median, minimum and maximum of `seconds`."""
    return f"{statistics.median(seconds):.3f} ({min(seconds):.3f} to {max(seconds):.3f})"


def _get_processor_name() -> str:
    cpu_info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", cpu_info.read_text()) if cpu_info.exists() else None
    return name[1] if name else platform.machine()
