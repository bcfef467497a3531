"""`fedloom doctor`: checks this machine, and the directory of an organisation, a local network or a node."""

import shutil
import socket
import ssl
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from importlib.metadata import version
from pathlib import Path

from cryptography import x509
from fabric_protos.common.common_pb2 import Block

from fedloom.common.errors import JobError, UserError
from fedloom.ledger.channel_config import Organisation, extract_config, read_organisations
from fedloom.ledger.client import Client
from fedloom.ledger.errors import LedgerError, Unavailable
from fedloom.ledger.peers import get_proxy_url
from fedloom.ledger.profile import MAIN_CHANNEL, Profile
from fedloom.ledger.store.client import StoreClient
from fedloom.ledger.store.discovery import get_store_address
from fedloom.network import chaincode, firewall, node_certificates, organisation_control, ports, processes
from fedloom.network.fabric_release import get_pinned_version, is_fabric_installed, require_fabric_binaries
from fedloom.network.local_layout import NETWORK_MANIFEST, Network
from fedloom.network.organisation_layout import ORGANISATION_MANIFEST, OrganisationDirectory
from fedloom.network.sites import Site

_TIMEOUT_SECONDS = 5
_EXPIRY_WARNING_PERIOD = timedelta(days=30)
_MIN_FREE_BYTES = 2 << 30


@dataclass(frozen=True)
class CheckResult:
    """The result of one check. If it is not `ok`, `text` gives the cause and the remedy."""

    topic: str
    ok: bool
    text: str


def run_diagnostics(directory: Path | None) -> tuple[list[CheckResult], list[str]]:
    """Check this machine and `directory`. Return the results and, for a consortium member, its firewall rules."""
    version_result = CheckResult("versions", True, f"Fedloom {version('fedloom')}")
    if directory is None:
        return [version_result, *_check_machine(Path.cwd(), requires_fabric=False)], []
    if (directory / NETWORK_MANIFEST).exists():
        return [version_result, *_check_local_network(Network.from_directory(directory))], []
    if (directory / ORGANISATION_MANIFEST).exists():
        organisation_directory = OrganisationDirectory.from_path(directory)
        if organisation_directory.is_local:
            return run_diagnostics(organisation_directory.path.parent)
        results, firewall_rules = _check_organisation(organisation_directory)
        return [version_result, *results], firewall_rules
    if (directory / "key.pem").exists():
        return [version_result, *_check_node(directory)], []
    raise UserError(f"{directory} is not the directory of an organisation, a network or a node. Check the path.")


def _check_machine(directory: Path, requires_fabric: bool) -> list[CheckResult]:
    return [_check_fabric(requires_fabric), _check_chaincode_build(), _check_disk_space(directory)]


def _check_local_network(network: Network) -> Iterator[CheckResult]:
    yield from _check_machine(network.directory, requires_fabric=network.kind == "fabric")
    yield from _check_processes(network.directory, network.sites, network.up_command)
    for organisation_directory in network.organisation_directories:
        yield from _check_certificates(organisation_directory)


def _check_organisation(organisation_directory: OrganisationDirectory) -> tuple[list[CheckResult], list[str]]:
    path, site = organisation_directory.path, organisation_directory.site
    results = _check_machine(path, requires_fabric=True)
    results += _check_certificates(organisation_directory)
    results += _check_processes(path, (site,), organisation_directory.up_command)
    members = _get_members(organisation_directory)
    other_members = [member for member in members if member.name != site.name]
    if is_running := processes.is_supervised(path):
        status = organisation_control.get_organisation_status(organisation_directory)
        results.append(CheckResult("ledger", status.is_ready, status.state))
    results += _check_reachability(organisation_directory, members if is_running else other_members)
    return results, firewall.format_firewall_rules(site, list(map(_build_member_site, other_members)))


def _run_check(topic: str, check: Callable[[], object], success_text: str) -> CheckResult:
    try:
        check()
    except (UserError, JobError) as error:
        return CheckResult(topic, False, str(error))
    return CheckResult(topic, True, success_text)


def _check_fabric(required: bool) -> CheckResult:
    with suppress(UserError):
        if not required and not is_fabric_installed():
            return CheckResult("versions", True, "No Fabric, which only a consortium needs (`fedloom network install`)")
    return _run_check("versions", require_fabric_binaries, f"Fabric {get_pinned_version().rpartition('.')[0]}.x")


def _check_chaincode_build() -> CheckResult:
    return _run_check("versions", chaincode.build_binary, "The chaincode is built")


def _check_disk_space(directory: Path) -> CheckResult:
    free_bytes = shutil.disk_usage(directory).free
    text = f"{free_bytes / (1 << 30):.1f} GiB free"
    if free_bytes >= _MIN_FREE_BYTES:
        return CheckResult("disk", True, text)
    remedy = f"Free at least {_MIN_FREE_BYTES >> 30} GiB: the ledger and the store grow with every round."
    return CheckResult("disk", False, f"{text}. {remedy}")


def _check_processes(directory: Path, sites: tuple[Site, ...], up_command: str) -> Iterator[CheckResult]:
    if not processes.is_supervised(directory):
        yield CheckResult("processes", False, f"Not running. Start it with `{up_command}`.")
        for site in sites:
            success_text = f"{site.ports[0]}-{site.ports[-1]} are free"
            yield _run_check("ports", partial(ports.require_free, site.ports, site.name, site.interface), success_text)
        return
    statuses = processes.list_processes(directory)
    closed_servers = [server for site in sites for server in site.servers if not ports.is_listening(server.port)]
    for server in closed_servers:
        yield CheckResult("ports", False, f"{server.path} does not listen on {server.port}. Read its output.log.")
    for name in (stopped_names := [process.name for process in statuses if process.pid is None]):
        yield CheckResult("processes", False, f"{name} is down. Read {processes.get_log_file(directory, name)}.")
    if not closed_servers and not stopped_names:
        yield CheckResult("processes", True, f"{len(statuses)} are running, and all peers and orderers listen")


def _check_certificates(organisation_directory: OrganisationDirectory) -> Iterator[CheckResult]:
    paths = [*organisation_directory.path.glob("*/*cert.pem"), *organisation_directory.path.glob("users/*/*cert.pem")]
    yield _check_validity_periods(
        paths, f"Add {organisation_directory.name} again with new keys, and remove the old one."
    )
    try:
        nodes = node_certificates.list_certificates(organisation_directory).certificates
    except UserError as error:
        yield CheckResult("certificates", False, str(error))
        return
    for node in nodes:
        if node.state == "pending":
            text = f"The revocation of {node.name} is pending. It completes once the ledger accepts transactions."
            yield CheckResult("certificates", False, text)
        elif node.state != "revoked" and node.expires and node.expires < datetime.now(UTC) + _EXPIRY_WARNING_PERIOD:
            text = f"Node {node.name}'s expiry date is {node.expires:%F}. Run `fedloom cert renew`, or revoke it."
            yield CheckResult("certificates", False, text)


def _check_validity_periods(paths: list[Path], remedy: str) -> CheckResult:
    now, expiry_times = datetime.now(UTC), []
    for path in paths:
        try:
            certificate = x509.load_pem_x509_certificate(path.read_bytes())
        except (OSError, ValueError):
            return CheckResult("certificates", False, f"{path} cannot be read. Restore it from a backup.")
        if now < certificate.not_valid_before_utc:
            return CheckResult("certificates", False, f"{path} is not valid yet. Set this machine's clock.")
        if (expiry_time := certificate.not_valid_after_utc) < now + _EXPIRY_WARNING_PERIOD:
            return CheckResult("certificates", False, f"{path} expires on {expiry_time:%F}. {remedy}")
        expiry_times.append(expiry_time)
    return CheckResult(
        "certificates", True, f"{len(paths)} are valid, the earliest expiry is on {min(expiry_times):%F}"
    )


def _get_members(organisation_directory: OrganisationDirectory) -> list[Organisation]:
    """Return the members according to the organisation's peers or, if those fail, the genesis block."""
    with Client(Profile.load(organisation_directory.admin_identity)) as client, suppress(LedgerError):
        return list(read_organisations(client.get_channel_config(MAIN_CHANNEL, _TIMEOUT_SECONDS)).values())
    genesis_block = Block.FromString((organisation_directory.path / f"channels/{MAIN_CHANNEL}.block").read_bytes())
    return list(read_organisations(extract_config(genesis_block)).values())


def _build_member_site(member: Organisation) -> Site:
    return Site(member.name, *member.peers[0])


def _check_reachability(
    organisation_directory: OrganisationDirectory, organisations: list[Organisation]
) -> list[CheckResult]:
    def check_member(member: Organisation) -> CheckResult:
        site = _build_member_site(member)
        context = ssl.create_default_context(cadata=member.tls_root.decode())
        context.load_cert_chain(
            organisation_directory.admin_identity / "tls-cert.pem",
            organisation_directory.admin_identity / "tls-key.pem",
        )
        context.set_alpn_protocols(["h2"])
        for port in site.public_ports:
            try:
                with socket.create_connection((site.host, port), _TIMEOUT_SECONDS) as connection:
                    context.wrap_socket(connection, server_hostname=site.host).close()
            except OSError as error:
                return CheckResult(
                    "reach", False, f"{site.name} at {site.host}:{port}: {_describe_connection_error(error)}"
                )
        return CheckResult("reach", True, f"{site.name} at {site.host}")

    with ThreadPoolExecutor(32) as executor:
        return list(executor.map(check_member, organisations))


def _describe_connection_error(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return (
            f"TLS failed ({error.reason}). Check both clocks, and that no firewall or other server accepts that port."
        )
    if isinstance(error, socket.gaierror):
        return "the host name does not resolve. Fix DNS."
    if isinstance(error, ConnectionRefusedError):
        return "nothing listens. Its admin should run `fedloom org up`, then `fedloom doctor`."
    return f"no answer ({error}). Open that port in its firewall and in yours."


def _check_node(directory: Path) -> Iterator[CheckResult]:
    profile = Profile.load(directory)
    host, peer = profile.connection.organisation, profile.connection.peers[0]
    yield _check_validity_periods([directory / "cert.pem", directory / "tls-cert.pem"], f"Ask {host} to renew it.")
    route = "through HTTPS_PROXY" if get_proxy_url(profile.connection.role, peer) else "directly"
    unreachable_text = (
        f"{host} is not reachable {route}. Set HTTPS_PROXY if you use a proxy, and ask {host} to open its firewall"
    )
    try:
        with Client(profile) as client:
            address = get_store_address(
                read_organisations(client.get_channel_config(MAIN_CHANNEL, _TIMEOUT_SECONDS))[host]
            )
    except Unavailable as error:
        yield CheckResult("reach", False, f"{unreachable_text}. {error}")
    except LedgerError as error:
        yield CheckResult("ledger", False, f"{error}. Check this machine's clock too.")
    else:
        yield CheckResult("reach", True, f"{host}'s ledger, {route}")
        with closing(StoreClient(profile, host, address)) as store:
            is_reachable = store.is_reachable()
        yield CheckResult(
            "reach", is_reachable, f"{host}'s store" if is_reachable else f"{unreachable_text}, at {address}."
        )
