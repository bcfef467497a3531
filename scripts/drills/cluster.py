"""A hosted job whose service processes can be killed, restarted or patched one at a time."""

import multiprocessing
import resource
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import psutil

from fedloom.common.retry import poll_until
from fedloom.experiments.hosting.launcher import HostedService
from fedloom.experiments.hosting.ledger_waiter import LedgerWaiter
from fedloom.experiments.hosting.orchestrator import propose_and_approve
from fedloom.experiments.hosting.service_configs import build_hosted_job_spec, write_service_configs
from fedloom.experiments.progress import ProgressListener
from fedloom.experiments.setup import set_up_experiment
from fedloom.job.loader import load_job
from fedloom.ledger.client import Client, Watermark
from fedloom.ledger.contract import Contract
from fedloom.ledger.errors import LedgerError
from fedloom.ledger.profile import MAIN_CHANNEL, Profile, Role
from fedloom.ledger.records import FinalRound
from fedloom.ledger.store.blob_store import BlobStore
from fedloom.ledger.store.client import StoreClient, StoreError
from fedloom.network import Network, ports
from fedloom.service.config import AggregatorConfig, load_config
from fedloom.training import devices
from fedloom.training.dp.account_file import create_account
from fedloom.training.dp.budgets import get_account_path

T = TypeVar("T")
ServicePatch = Callable[[], object]
"""A picklable function that runs in a service's process before the service starts, for example to patch its code."""

AGGREGATOR, NODES = "fedloom_aggregator", "fedloom_node"
"""The values of a `package` parameter."""
TIMEOUT_SECONDS = 120

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload([f"{AGGREGATOR}.service", f"{NODES}.service", __name__])


class JobCluster:
    """One job's aggregators and nodes, configured as `fedloom run` would, and clients for any of its identities.

    Where a method takes `organisation` and `package`, they select services, and None selects all. The ledger clients
    share one watermark, so each sees the commits of the others.
    """

    def __init__(self, network: Network, job: Mapping[str, Any], directory: Path, stack: ExitStack) -> None:
        self.network = network
        self.directory = directory
        self.job_name = f"run-{network.id[:12]}-{secrets.token_hex(6)}"
        with devices.limit_threads(1):
            self.experiment = set_up_experiment(load_job(job))
        self.job_spec = build_hosted_job_spec(self.experiment)
        self.client_indices = self.experiment.client_indices
        self._stack = stack
        self._watermark = Watermark()
        store_ports = zip(network.organisations, stack.enter_context(ports.reserve_block()), strict=False)
        self._store_addresses = {
            organisation: f"{network.get_organisation_directory(organisation).site.host}:{port}"
            for organisation, port in store_ports
        }
        self._services = write_service_configs(
            self.experiment, self.job_name, network, self._store_addresses, directory, directory / "data"
        )
        if self.experiment.job.privacy.budget:
            for client_index in range(self.experiment.job.client_count):
                create_account(get_account_path(directory, client_index))
        self._processes: dict[HostedService, BaseProcess] = {}
        self.admins = {name: self.connect_contract(name, "admin") for name in network.organisations}
        """The job's contract, as each organisation's admin."""
        self.stores = {name: self.connect_store(name, name, "admin") for name in network.organisations}
        """Each organisation's store, as its own admin."""
        self.ledger = self.admins[network.organisations[0]]
        self.namespace_hooks: dict[str, ServicePatch] = {}
        """For each organisation that has its own network namespace, the function that moves a service into it."""
        self.memory_limit_bytes: int | None = None
        """How much a service may allocate beyond its imports."""

    def connect_contract(self, organisation: str, role: Role, name: str = "", *, isolated: bool = False) -> Contract:
        """Return the job's contract under an identity, whose name defaults to `role`.

        An `isolated` client has its own watermark, so it also answers while its peers lag behind other organisations'.
        """
        client = Client(self._load_profile(organisation, role, name), Watermark() if isolated else self._watermark)
        return Contract(self._stack.enter_context(client), self.job_name)

    def connect_store(self, store_owner: str, organisation: str, role: Role, name: str = "") -> StoreClient:
        """Return a client for the store of `store_owner`, under an identity of `organisation`."""
        profile = self._load_profile(organisation, role, name)
        return self._stack.enter_context(closing(StoreClient(profile, store_owner, self._store_addresses[store_owner])))

    def get_job_directory(self, organisation: str) -> Path:
        """Return this job's directory in the organisation's store."""
        (service,) = self.list_services(organisation, AGGREGATOR)
        return load_config(AggregatorConfig, service.config).store_directory / self.job_name

    def open_blob_store(self, organisation: str) -> BlobStore:
        """Open the organisation's store directly on disk."""
        return BlobStore(self.get_job_directory(organisation).parent)

    def list_services(self, organisation: str | None = None, package: str | None = None) -> list[HostedService]:
        """Return the selected services, whether or not they are running."""
        return [
            service
            for service in self._services
            if organisation in (None, service.config.parent.name) and package in (None, service.package)
        ]

    def list_processes(self, organisation: str | None = None, package: str | None = None) -> list[psutil.Process]:
        """Return the processes of the selected services, which must be running."""
        return [psutil.Process(self._processes[service].pid) for service in self.list_services(organisation, package)]

    def read_log(self, organisation: str, package: str) -> str:
        """Return the concatenated logs of the selected services."""
        return "".join(service.log_file.read_text() for service in self.list_services(organisation, package))

    def start_services(
        self, organisation: str | None = None, package: str | None = None, *patches: ServicePatch
    ) -> None:
        """Start the selected services with `patches` applied, after killing any of them that is running."""
        self.kill_services(organisation, package)
        for service in self.list_services(organisation, package):
            hooks = [hook for name, hook in self.namespace_hooks.items() if service in self.list_services(name)]
            arguments = service, [*hooks, *patches], self.memory_limit_bytes
            self._processes[service] = _FORK_SERVER.Process(target=_run_patched_service, args=arguments)
            self._processes[service].start()

    def kill_services(self, organisation: str | None = None, package: str | None = None) -> None:
        """Send SIGKILL to the selected services, and wait for them to exit."""
        services = self.list_services(organisation, package)
        processes = [self._processes.pop(service) for service in services if service in self._processes]
        for process in processes:
            process.kill()
        for process in processes:
            process.join()

    def propose_job(self, *approvers: str) -> None:
        """Propose the job, and approve it as the organisations in `approvers`, or as all if none is given."""
        admins = {name: self.admins[name] for name in approvers or self.admins}
        stores = {name: self.stores[name] for name in admins}
        waiter = LedgerWaiter(self.ledger, self._check_services, ProgressListener())
        propose_and_approve(self.experiment, self.job_spec, admins, stores, waiter)

    def cancel_job(self) -> None:
        """Vote to cancel the job as the first two organisations, which are a quorum."""
        for admin in list(self.admins.values())[:2]:
            self.call_with_retry(admin.vote_cancel, "enough")

    def call_with_retry(self, action: Callable[..., T], *arguments: object, **keywords: object) -> T:
        """Call `action` until it raises no ledger or store error, and return its result."""
        return self.wait_until(lambda: [action(*arguments, **keywords)])[0]

    def wait_until(self, poll: Callable[[], T | None], interval_seconds: float = 0.1) -> T:
        """Call `poll` until its result is truthy, and return it. Ledger and store errors are retried.

        Raise TimeoutError after `TIMEOUT_SECONDS`, and ChildProcessError if a service exits.
        """
        last_error = ""

        def try_poll() -> T | None:
            nonlocal last_error
            self._check_services()
            try:
                return poll()
            except (LedgerError, StoreError) as error:
                last_error = str(error)
                return None

        if result := poll_until(try_poll, interval_seconds=interval_seconds, timeout_seconds=TIMEOUT_SECONDS):
            return result
        raise TimeoutError(f"Timed out after {TIMEOUT_SECONDS} s. The logs are in {self.directory}. {last_error}")

    def wait_for_final_round(self, round_number: int, attestation_count: int = 0) -> FinalRound:
        """Return the round once it is final and has `attestation_count` attestations. Every client then sees it."""

        def poll_round() -> FinalRound | None:
            final_round = self.ledger.get_final_round(round_number)
            self.ledger.client.get_head(MAIN_CHANNEL)  # Raises the shared watermark.
            return final_round if len(final_round.attestations) >= attestation_count else None

        return self.wait_until(poll_round)

    def wait_for_event(self, event_name: str) -> None:
        """Return just after the job's next transaction of the chaincode function `event_name` has committed."""
        with self.ledger.client.events(MAIN_CHANNEL) as events:
            (timer := threading.Timer(TIMEOUT_SECONDS, events.close)).start()
            try:
                if not any(event.name == event_name and self.job_name.encode() in event.payload for event in events):
                    raise TimeoutError(
                        f"No {event_name} event in {TIMEOUT_SECONDS} s. The logs are in {self.directory}."
                    )
            finally:
                timer.cancel()

    def _check_services(self) -> None:
        for service, process in self._processes.items():
            if process.exitcode is not None:
                log_tail = service.log_file.read_text()[-2000:]
                raise ChildProcessError(
                    f"{service.config} exited unexpectedly with code {process.exitcode}: {log_tail}"
                )

    def _load_profile(self, organisation: str, role: Role, name: str) -> Profile:
        """Load an identity with its peers' public addresses, because the organisation may be on another host."""
        profile = Profile.load(self.network.identity(organisation, role, name or role))
        connection = profile.connection.model_copy(update={"peers": self.network.get_peer_addresses(organisation)})
        return replace(profile, connection=connection)


@contextmanager
def create_cluster(network: Network, job: Mapping[str, Any], directory: Path) -> Iterator[JobCluster]:
    """Yield a cluster for `job` with no service started and nothing proposed. Its services are killed on exit."""
    with ExitStack() as stack:
        cluster = JobCluster(network, job, directory, stack)
        stack.callback(cluster.kill_services)
        yield cluster


def _run_patched_service(
    service: HostedService, patches: Sequence[ServicePatch], memory_limit_bytes: int | None
) -> None:
    if memory_limit_bytes:
        data_limit = psutil.Process().memory_info().data + memory_limit_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (data_limit, data_limit))
    for apply_patch in patches:
        apply_patch()
    service.run_in_child()
