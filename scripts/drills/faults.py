"""The faults. Each is injected at one step of a round, checks what must hold while it lasts, and is then repaired."""

import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import psutil

from fedloom import network
from fedloom.ledger.records import FinalRound
from fedloom.ledger.store.blob_store import MODELS, BlobKey, get_updates_namespace
from fedloom.network.processes import SUPERVISOR, get_log_file
from fedloom.tensors.weights import compute_digest
from scripts.drills import byzantine
from scripts.drills.cluster import AGGREGATOR, NODES, JobCluster, ServicePatch
from scripts.drills.invariants import InvariantChecker, InvariantError
from scripts.drills.links import DELAY_MS, NetworkLinks

STEPS = ("Submit", "Permit", "Attest", "Measure")
"""The chaincode functions after whose commit a fault can be injected."""
_PARTITION_SECONDS = 15


@dataclass(frozen=True)
class FaultContext:
    """The arguments of one injection. `victim` is the affected organisation, and `step` an entry of `STEPS`."""

    cluster: JobCluster
    checker: InvariantChecker
    rng: random.Random
    victim: str
    step: str
    links: NetworkLinks | None = None

    @property
    def others(self) -> list[str]:
        """The organisations other than the victim."""
        return [name for name in self.cluster.admins if name != self.victim]

    def wait_for_step(self) -> None:
        """Record the final rounds so far, and return just after the next transaction of `step` has committed."""
        self.checker.get_open_round(self.others[0])
        self.cluster.wait_for_event(self.step)


def kill_service(package: str, context: FaultContext) -> None:
    """Kill and restart the victim's `package`. With probability 1/4 it stays down for a whole round."""
    stays_down = context.rng.random() < 0.25
    context.wait_for_step()
    context.cluster.kill_services(context.victim, package)
    if stays_down:
        context.checker.wait_for_new_round(context.others[0])
    context.cluster.start_services(context.victim, package)


def kill_chaincode(context: FaultContext) -> None:
    """Kill the victim's chaincode service, or the only one on an embedded ledger."""
    names = [name for name in list_ledger_processes(context.cluster.network) if "/chaincode" in name]
    _kill_and_await_restart(context, next((name for name in names if name.startswith(context.victim)), names[0]))


def kill_peer(context: FaultContext) -> None:
    """Kill one of the victim's peers."""
    peer = context.rng.choice(context.cluster.network.get_servers("peer", context.victim))
    _kill_and_await_restart(context, peer.path)


def kill_raft_leader(context: FaultContext) -> None:
    """Kill the orderer that leads the training channel."""
    _kill_and_await_restart(context, find_raft_leader(context.cluster.network))


def kill_embedded_ledger(context: FaultContext) -> None:
    """Kill the embedded ledger's server."""
    _kill_and_await_restart(context, "ledger")


def kill_organisation(context: FaultContext) -> None:
    """Kill the victim's peers, orderers, chaincode, aggregator and nodes, and keep them down for a whole round."""
    cluster, processes = context.cluster, list_ledger_processes(context.cluster.network)
    context.wait_for_step()
    with suspend_process(processes[SUPERVISOR]):
        for name, process in processes.items():
            if name.startswith(f"{context.victim}/"):
                process.kill()
        cluster.kill_services(context.victim)
        context.checker.wait_for_new_round(context.others[0])
    cluster.wait_until(context.checker.contracts[context.victim].get_status)
    cluster.start_services(context.victim)


def kill_everything(context: FaultContext) -> None:
    """Kill every process of the ledger and of the job, and start them all again."""
    cluster, ledger_processes = context.cluster, list(list_ledger_processes(context.cluster.network).values())
    context.wait_for_step()
    for process in ledger_processes + cluster.list_processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    cluster.kill_services()
    cluster.wait_until(lambda: not network.get_network_status(cluster.network.directory).is_running)
    network.start_network(cluster.network.directory, embedded=cluster.network.kind == "embedded", detach=False)
    cluster.start_services()


def lose_quorum(context: FaultContext) -> None:
    """Kill the two aggregators other than the victim's, which must then log what the job is waiting for."""
    cluster = context.cluster
    log_offset = len(cluster.read_log(context.victim, AGGREGATOR))
    context.wait_for_step()
    for organisation in context.others:
        cluster.kill_services(organisation, AGGREGATOR)
    cluster.wait_until(lambda: "is waiting for" in cluster.read_log(context.victim, AGGREGATOR)[log_offset:])
    for organisation in context.others:
        cluster.start_services(organisation, AGGREGATOR)


def damage_files(delete: bool, context: FaultContext) -> None:
    """Delete or corrupt the victim's newest model and one update of its round. Reading them must restore them."""
    cluster, checker, victim = context.cluster, context.checker, context.victim
    job_directory = cluster.get_job_directory(victim)
    context.wait_for_step()
    final_round = cluster.wait_until(
        lambda: checker.contracts[victim].get_final_round(checker.get_open_round(victim) - 1)
    )
    update_keys = [
        BlobKey(cluster.job_name, get_updates_namespace(final_round.round_number), submission.digest)
        for submission in final_round.submissions
        if submission.client_index in final_round.permitted
    ]
    for key in [BlobKey(cluster.job_name, MODELS, final_round.result.model_digest), *update_keys[:1]]:
        path = job_directory / key.namespace / key.digest
        cluster.wait_until(path.exists)
        content = bytearray(path.read_bytes())
        content[context.rng.randrange(len(content))] ^= 1
        if delete:
            path.unlink()
        else:
            path.write_bytes(content)
        cluster.call_with_retry(cluster.stores[victim].get_blob, key, cluster.job_spec.max_file_bytes)
        if compute_digest(path.read_bytes()) != key.digest:
            raise InvariantError(f"{path} was not restored.")


def fill_disk(context: FaultContext) -> None:
    """Fill the victim's store, which must be a small file system of its own, for a whole round."""
    if not (job_directory := context.cluster.get_job_directory(context.victim)).is_mount():
        raise InvariantError(f"{job_directory} is not a mount point, so it will not be filled.")
    context.wait_for_step()
    filler_path = job_directory / "filler"
    with filler_path.open("wb", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(1 << 20))
    context.checker.wait_for_new_round(context.others[0])
    filler_path.unlink()


def run_byzantine_service(package: str, patch: ServicePatch, context: FaultContext) -> None:
    """Run the victim's `package` with `patch` until a new round that permits all the others' updates is final."""
    cluster, checker, victim = context.cluster, context.checker, context.victim
    dishonest_rounds = checker.dishonest_rounds[victim] if patch is byzantine.attest_wrong_model else []
    dishonest_rounds.append(range(cluster.open_blob_store(victim).get_checkpoint(cluster.job_name), sys.maxsize))
    context.wait_for_step()
    cluster.start_services(victim, package, patch)
    honest_clients = {client_index for name in context.others for client_index in cluster.client_indices[name]}

    def poll_new_round() -> FinalRound | None:
        final_round = checker.wait_for_new_round(context.others[0])
        return final_round if honest_clients <= set(final_round.permitted) else None

    final_round = cluster.wait_until(poll_new_round)
    if package == NODES and set(final_round.permitted) != honest_clients:
        raise InvariantError(f"Round {final_round.round_number} permits a malformed update.")
    cluster.start_services(victim, package)
    dishonest_rounds[-1] = range(dishonest_rounds[-1].start, checker.get_open_round(victim) + 1)


def withhold_updates(context: FaultContext) -> None:
    """Make the victim's store withhold its updates from one other organisation."""
    patch = partial(byzantine.withhold_updates_from, context.rng.choice(context.others))
    run_byzantine_service(AGGREGATOR, patch, context)


def partition_one_organisation(context: FaultContext) -> None:
    """Isolate the victim until the others have finished a round, which the victim's peers must not receive."""
    assert context.links
    context.wait_for_step()
    with context.links.isolate_organisations([context.victim]):
        round_number = context.checker.wait_for_new_round(context.others[0]).round_number
        victim_status = context.cluster.call_with_retry(context.checker.contracts[context.victim].get_status)
        if victim_status.job.round_number > round_number:
            raise InvariantError(f"{context.victim} received round {round_number}, so it was not isolated.")


def partition_all_organisations(context: FaultContext) -> None:
    """Isolate every organisation. No partition has a quorum, so no new round may become final in any."""
    assert context.links
    context.wait_for_step()
    with context.links.isolate_organisations(context.cluster.admins):
        open_round_number = max(map(context.checker.get_open_round, context.cluster.admins))
        time.sleep(_PARTITION_SECONDS)
        # The last attestation of the open round may already have been in flight.
        if max(map(context.checker.get_open_round, context.cluster.admins)) > open_round_number + 1:
            raise InvariantError("A round became final without a quorum.")


def delay_and_lose_packets(context: FaultContext) -> None:
    """Add latency and packet loss to every link for two rounds."""
    assert context.links
    context.wait_for_step()
    with context.links.degrade_links():
        for _ in range(2):
            context.checker.wait_for_new_round(context.victim)
        if context.links.measure_round_trip(context.victim) < DELAY_MS / 1000:
            raise InvariantError(f"A round trip took less than {DELAY_MS} ms, so the links were not delayed.")


def list_ledger_processes(ledger_network: network.Network) -> dict[str, psutil.Process]:
    """Return the network's running processes by name, the supervisor first."""
    processes = network.get_network_status(ledger_network.directory).processes
    return {process.name: psutil.Process(process.pid) for process in processes if process.pid}


def find_raft_leader(ledger_network: network.Network) -> str:
    """Return the name of the orderer that last became the training channel's leader. It needs `log_elections`."""
    pattern = re.compile(r"^(\S+ \S+) .*Start accepting requests as Raft leader.*channel=training", re.MULTILINE)
    logs = {
        orderer.path: get_log_file(ledger_network.directory, orderer.path).read_text()
        for orderer in ledger_network.get_servers("orderer")
    }
    return max((timestamp, name) for name, log in logs.items() for timestamp in pattern.findall(log))[1]


def log_elections() -> None:
    """Make the orderers of every network that this process starts from now on log their leader elections."""
    from fedloom.network.fabric import ENVIRONMENT

    ENVIRONMENT["FABRIC_LOGGING_SPEC"] += ":orderer.consensus.etcdraft=info"


@contextmanager
def suspend_process(process: psutil.Process) -> Iterator[None]:
    """Stop `process` for the duration of the block."""
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def _kill_and_await_restart(context: FaultContext, name: str) -> None:
    """Kill the ledger process `name`, and wait until the network's supervisor has restarted it."""
    cluster = context.cluster
    process = cluster.wait_until(lambda: list_ledger_processes(cluster.network).get(name))
    context.wait_for_step()
    process.kill()
    cluster.wait_until(lambda: list_ledger_processes(cluster.network).get(name, process) != process)


@dataclass(frozen=True)
class Fault:
    """A kind of fault."""

    inject: Callable[[FaultContext], None]
    weight: int = 0
    """Its relative frequency in the random part of a plan."""
    environments: tuple[str, ...] = ("fabric", "embedded")
    """The values of `--on` for which it is available."""


FAULTS = {
    "kill node": Fault(partial(kill_service, NODES), 8),
    "kill aggregator": Fault(partial(kill_service, AGGREGATOR), 12),
    "kill chaincode": Fault(kill_chaincode, 3),
    "kill peer": Fault(kill_peer, 3, ("fabric",)),
    "kill Raft leader": Fault(kill_raft_leader, 2, ("fabric",)),
    "kill embedded ledger": Fault(kill_embedded_ledger, 6, ("embedded",)),
    "kill organisation": Fault(kill_organisation, 0, ("fabric",)),
    "kill everything": Fault(kill_everything),
    "lose quorum": Fault(lose_quorum),
    "corrupt files": Fault(partial(damage_files, False), 4),
    "delete files": Fault(partial(damage_files, True), 4),
    "fill disk": Fault(fill_disk),
    "attest a wrong model": Fault(partial(run_byzantine_service, AGGREGATOR, byzantine.attest_wrong_model), 1),
    "attest twice": Fault(partial(run_byzantine_service, AGGREGATOR, byzantine.attest_twice), 1),
    "close immediately": Fault(partial(run_byzantine_service, AGGREGATOR, byzantine.close_immediately), 1),
    "permit nothing": Fault(partial(run_byzantine_service, AGGREGATOR, byzantine.permit_nothing), 1),
    "withhold updates": Fault(withhold_updates),
    "serve wrong bytes": Fault(partial(run_byzantine_service, AGGREGATOR, byzantine.serve_wrong_bytes)),
    "serve slowly": Fault(partial(run_byzantine_service, AGGREGATOR, byzantine.serve_slowly)),
    "serve an endless stream": Fault(partial(run_byzantine_service, AGGREGATOR, byzantine.serve_endless_stream)),
    "send a false header": Fault(partial(run_byzantine_service, NODES, byzantine.send_false_header), 1),
    "send wrong tensors": Fault(partial(run_byzantine_service, NODES, byzantine.send_wrong_tensors), 1),
    "partition one organisation": Fault(partition_one_organisation, 1, ("hosts",)),
    "partition all organisations": Fault(partition_all_organisations, 1, ("hosts",)),
    "delay and lose packets": Fault(delay_and_lose_packets, 1, ("hosts",)),
}
