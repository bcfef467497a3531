"""The assignment of tests to xdist workers, and the summary of skipped tests."""

import signal
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.ledgers"]

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background run would pass SIG_IGN on to its children.

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_get_xdist_group(item)))


def _get_xdist_group(item):
    """Return one group for tests that share a slow fixture, and otherwise one group per file."""
    directory, parameter_values = (
        item.path.parent.name,
        item.callspec.params.values() if hasattr(item, "callspec") else (),
    )
    if directory == "audit":  # It has ledgers of its own.
        return directory
    if "fabric_network" in item.fixturenames or any(
        isinstance(value, str) and value == "fabric" for value in parameter_values
    ):
        return "fabric"
    return directory if directory == "gateway" else f"{directory}.{item.path.stem}"


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}", yellow=True)
