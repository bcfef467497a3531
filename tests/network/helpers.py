"""Test helpers for local networks and their processes."""

import subprocess
import sys
from pathlib import Path

import psutil

from fedloom.common.retry import poll_until
from fedloom.ledger import contract
from fedloom.ledger.client import Client
from fedloom.ledger.profile import MAIN_CHANNEL, Profile
from fedloom.network import get_network_status


def wait_until(condition, *, interval_seconds=0.02, timeout_seconds=60):
    """Poll `condition` and return its first truthy result. Fail after `timeout_seconds`."""
    result = poll_until(condition, interval_seconds=interval_seconds, timeout_seconds=timeout_seconds)
    assert result, f"{condition} still returns {result!r} after {timeout_seconds} s"
    return result


def find_processes_in(directory):
    """Return the processes whose working directory is under `directory`, without using the supervisor's status file."""
    all_processes = psutil.process_iter(["cwd"])
    return [process for process in all_processes if Path(process.info["cwd"] or "/").is_relative_to(directory)]


def get_process_ids(directory):
    """Return the pid of each process of the network in `directory`, by process name."""
    return {process.name: process.pid for process in get_network_status(directory).processes}


def connect_client(network, organisation="Org1", role="admin", watermark=None):
    """Return a ledger client for the identity of `organisation` that is named after its `role`."""
    return Client(Profile.load(network.identity(organisation, role, role)), watermark)


def list_jobs(network):
    """Return the names of the jobs, including any that a client of Org1 has just committed."""
    with connect_client(network) as client:
        client.get_head(MAIN_CHANNEL, all_peers=True)
        return list(contract.list_jobs(client))


def start_network_command(*arguments):
    """Start `fedloom network ARGUMENTS` as a subprocess, with its standard output piped."""
    code = "from fedloom_cli.network import app; app()"
    return subprocess.Popen([sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE, text=True)


def build_fake_fabric(version="v3.1.5"):
    """Return shell scripts, by binary name, that print `version` as Fabric does and fail on any other argument."""
    script = f'#!/bin/sh\ncase "$1" in *version) echo " Version: {version}";; *) echo "cannot $1"; exit 1;; esac\n'
    return dict.fromkeys(("peer", "orderer", "configtxgen", "osnadmin"), script.encode())


def write_executables(directory, scripts):
    """Write each of `scripts` into `directory` as an executable file."""
    directory.mkdir(exist_ok=True)
    for name, script in scripts.items():
        (directory / name).write_bytes(script)
        (directory / name).chmod(0o755)
