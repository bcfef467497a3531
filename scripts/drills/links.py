"""A consortium in network namespaces with no route out, whose links can be partitioned or degraded."""

import ctypes
import os
import secrets
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import tomli_w

from fedloom.common.retry import poll_until
from fedloom.experiments.setup import ORGANISATIONS
from fedloom.network import Network, chaincode
from fedloom.network.organisation_layout import OrganisationDirectory
from scripts.drills.cluster import ServicePatch
from scripts.hosts import Hosts, run_ip

DELAY_MS, LOSS_PERCENT = 100, 1
"""The one-way delay and packet loss between two organisations. Each organisation's link adds half."""

_CLONE_NEWNET = 0x40000000


class NetworkLinks:
    """The links that connect each organisation's namespace to the common bridge."""

    def __init__(self, hosts: Hosts, network: Network) -> None:
        self._hosts, self.network = hosts, network

    def get_namespace_hook(self, organisation: str) -> ServicePatch:
        """Return a function that moves the calling thread into the organisation's namespace."""
        return partial(_enter_namespace, _get_namespace_path(self._hosts[organisation].namespace))

    @contextmanager
    def isolate_organisations(self, organisations: Collection[str]) -> Iterator[None]:
        """Drop all packets between each of `organisations` and every other one. The drill can still reach them."""
        for name in organisations:
            other_addresses = ", ".join(host.address for host in self._hosts.values() if host.name != name)
            chains = (
                f"chain {hook} {{ type filter hook {hook} priority 0; ip {field} {{ {other_addresses} }} drop; }};"
                for hook, field in (("prerouting", "saddr"), ("postrouting", "daddr"))
            )
            self._hosts[name].run_script(f"nft 'table inet partition {{ {' '.join(chains)} }}'")
        try:
            yield
        finally:
            for name in organisations:
                self._hosts[name].run_script("nft delete table inet partition")

    @contextmanager
    def degrade_links(self) -> Iterator[None]:
        """Add delay and packet loss to every link. This uses wirefilter, so the kernel needs no netem."""
        with ExitStack() as stack:
            for name in self._hosts:
                self._degrade_link(name, stack)
            yield

    def measure_round_trip(self, organisation: str) -> float:
        """Return the seconds that a TCP handshake takes from the drill to one of the organisation's peers."""
        started_at, peer = time.monotonic(), self.network.get_servers("peer", organisation)[0]
        socket.create_connection((peer.host, peer.port), timeout=30).close()
        return time.monotonic() - started_at

    def _degrade_link(self, name: str, stack: ExitStack) -> None:
        """Reroute the link `name` through a bridge of its own, a VDE switch and a wirefilter, until `stack` closes."""
        run_ip_link = partial(run_ip, "-n", self._hosts.hub, "link")
        host_tap, hub_tap, filter_bridge = f"{name}-host", f"{name}-hub", f"{name}-filter"
        run_ip_link("add", filter_bridge, "up", "type", "bridge")
        stack.callback(run_ip_link, "delete", filter_bridge)
        for tap, bridge in ((host_tap, filter_bridge), (hub_tap, "bridge")):
            run_ip("-n", self._hosts.hub, "tuntap", "add", tap, "mode", "tap")
            stack.callback(run_ip_link, "delete", tap)
            run_ip_link("set", tap, "master", bridge, "up")
        socket_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "switch")  # It must be short.
        switch = self._start_in_hub(stack, "vde_switch", "--hub", "--tap", host_tap, "--sock", str(socket_path))
        control_socket = socket_path / "ctl"
        poll_until(lambda: control_socket.exists() or switch.poll() is not None, interval_seconds=0.05)
        if not control_socket.exists():
            raise ChildProcessError("vde_switch did not start. Install vde-switch and vde-wirefilter.")
        wire = f"{socket_path}:tap://{hub_tap}"
        self._start_in_hub(stack, "wirefilter", "-v", wire, "-d", str(DELAY_MS / 2), "-l", str(LOSS_PERCENT / 2))
        run_ip_link("set", name, "master", filter_bridge)
        stack.callback(run_ip_link, "set", name, "master", "bridge")

    def _start_in_hub(self, stack: ExitStack, *command: str) -> subprocess.Popen[bytes]:
        full_command = ["ip", "netns", "exec", self._hosts.hub, *command]
        process = stack.enter_context(
            subprocess.Popen(full_command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        )
        stack.callback(process.kill)
        return process


@contextmanager
def start_consortium(directory: Path) -> Iterator[NetworkLinks]:
    """Bootstrap a consortium with the commands of `docs/consortium.md`, one network namespace for each organisation.

    Within the block, the calling thread and the threads that it starts are in the namespace of the common bridge.
    """
    chaincode.build_binary()
    (directory / "hosts").mkdir(parents=True)
    with ExitStack() as stack, ThreadPoolExecutor() as executor:
        hosts = Hosts(directory / "hosts", stack)
        for number, name in enumerate(ORGANISATIONS, 1):
            hosts.add_host(name, f"192.0.2.{number}", firewall=False)
        members = [{"name": host.name, "host": host.address} for host in hosts.values()]
        (directory / "consortium.toml").write_text(tomli_w.dumps({"organisation": members}))
        for command in (
            "org init $ME consortium.toml $ME",
            "org found $ME consortium.toml */*.bundle.json",
            "org up $ME",
            "org status $ME --wait",
        ):
            script = f"(cd {shlex.quote(str(directory))} && fedloom {command})"
            list(executor.map(lambda host, script=script: host.run_script(script), hosts.values()))
        run_ip("-n", hosts.hub, "address", "add", "192.0.2.254/24", "dev", "bridge")
        run_ip("-n", hosts.hub, "link", "set", "lo", "up")
        original_namespace = stack.enter_context(Path("/proc/self/ns/net").open("rb"))
        _enter_namespace(_get_namespace_path(hosts.hub))
        stack.callback(_enter_namespace, Path(f"/proc/self/fd/{original_namespace.fileno()}"))
        sites = tuple(OrganisationDirectory.from_path(directory / name).site for name in hosts)
        yield NetworkLinks(hosts, Network(directory, "fabric", secrets.token_hex(16), sites, established=True))


def _get_namespace_path(namespace: str) -> Path:
    return Path("/run/netns", namespace)


def _enter_namespace(namespace: Path) -> None:
    with namespace.open("rb") as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(namespace))
