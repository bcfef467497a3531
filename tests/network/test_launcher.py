"""The launcher of hosted services, with a stub package in place of the node and the aggregator."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.network.helpers import wait_until

STUB_SERVICE = """
import os, signal, time
from fedloom.common.errors import UserError

def run_service(config, adversary_factory):
    print("started", flush=True)
    if config.stem == "invalid":
        raise UserError("The configuration is invalid.")
    if config.stem == "crashing":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(60)
"""


def start_launcher(directory, *service_names):
    """Start a launcher with one stub service for each of `service_names`, whose name selects its behaviour."""
    (directory / "stub").mkdir()
    (directory / "stub/service.py").write_text(STUB_SERVICE)
    launcher = subprocess.Popen(
        [sys.executable, "-m", "fedloom.experiments.hosting.launcher", "stub"],
        env=os.environ | {"PYTHONPATH": str(directory)},
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    print(json.dumps([("stub", str(directory / f"{name}.toml")) for name in service_names]), file=launcher.stdin)
    launcher.stdin.flush()
    return launcher


@pytest.mark.parametrize(
    ("name", "exit_code", "message", "start_count"),
    [("invalid", 2, "The configuration is invalid.", 1), ("crashing", 1, "keeps failing (exit -9)", 6)],
)
def test_permanent_failure_is_reported_and_stops_the_other_services(tmp_path, name, exit_code, message, start_count):
    with start_launcher(tmp_path, "healthy", name) as launcher:
        assert launcher.wait() == exit_code
        assert message in launcher.stderr.read()
    assert (tmp_path / f"{name}.log").read_text().count("started") == start_count
    assert not psutil.pid_exists(int((tmp_path / "healthy.pid").read_text()))


def test_services_stop_when_standard_input_is_closed(tmp_path):
    with start_launcher(tmp_path, "healthy") as launcher:
        wait_until((tmp_path / "healthy.pid").exists)
    assert launcher.returncode == 0
    assert not psutil.pid_exists(int((tmp_path / "healthy.pid").read_text()))
