"""Simulated hosts: network namespaces on a private bridge, with no route to any other network."""

import os
import secrets
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from fedloom.common.retry import poll_until

_DROP_INBOUND = """
nft add table inet filter
nft add chain inet filter input '{ type filter hook input priority 0; policy drop; }'
nft add rule inet filter input iif lo accept
nft add rule inet filter input ct state established accept
"""


def run_ip(*arguments: str) -> str:
    """Run iproute2's `ip` with `arguments`, and return its output."""
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@dataclass(frozen=True)
class Host:
    """One host: a network namespace, its IPv4 address and its working directory."""

    name: str
    namespace: str
    address: str
    directory: Path

    def run_script(self, script: str, check: bool = True) -> str:
        """Run a shell script in the host's namespace and directory, and return its output.

        Exported variables persist to the host's next script. With `check`, a failure raises AssertionError.
        """
        wrapped_script = f"set -e\n. ../{self.name}.env\n{script}\nexport -p > ../{self.name}.env"
        command = ["ip", "netns", "exec", self.namespace, "sh", "-c", wrapped_script]
        process = subprocess.run(command, cwd=self.directory, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert not (check and process.returncode), f"At {self.name}:\n{script}\n{process.stdout}{process.stderr}"
        return process.stdout + process.stderr


class Hosts(dict[str, Host]):
    """The hosts by name. Their bridge is in the namespace `hub`. Closing `stack` kills and deletes them all."""

    def __init__(self, directory: Path, stack: ExitStack) -> None:
        self._directory, self._stack, self._prefix = directory, stack, f"fedloom-{secrets.token_hex(4)}"
        self.hub = self._create_namespace("hub")
        run_ip("-n", self.hub, "link", "add", "bridge", "up", "type", "bridge")
        (directory / "bin").mkdir()
        (directory / "bin/fedloom").write_text(
            f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m fedloom_cli "$@"\n'
        )
        (directory / "bin/fedloom").chmod(0o755)

    def add_host(self, name: str, address: str, firewall: bool = True) -> Host:
        """Create a host at `address`. With `firewall`, it accepts no inbound connection."""
        host = self[name] = Host(name, self._create_namespace(name), address, self._directory / name)
        run_ip("-n", self.hub, "link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", host.namespace)
        run_ip("-n", self.hub, "link", "set", name, "master", "bridge", "up")
        run_ip("-n", host.namespace, "address", "add", f"{address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            run_ip("-n", host.namespace, "link", "set", device, "up")
        host.directory.mkdir()
        bin_directory = shlex.quote(str(self._directory / "bin"))
        environment = "unset no_proxy NO_PROXY https_proxy HTTPS_PROXY\n"
        environment += f'export ME={name} OMP_WAIT_POLICY=passive PATH={bin_directory}:"$PATH"'
        (self._directory / f"{name}.env").write_text(environment)
        if firewall:
            host.run_script(_DROP_INBOUND)
        return host

    def _create_namespace(self, name: str) -> str:
        run_ip("netns", "add", namespace := f"{self._prefix}-{name}")
        self._stack.callback(run_ip, "netns", "delete", namespace)
        self._stack.callback(_kill_processes, namespace)
        return namespace


def _kill_processes(namespace: str) -> None:
    """Kill the processes in `namespace` until none is left."""

    def kill_remaining() -> list[str]:
        pids = run_ip("netns", "pids", namespace).split()
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        return pids

    poll_until(lambda: not kill_remaining(), interval_seconds=0.02)
