"""Planning a sequence of faults, and running it against one job, which is then cancelled and audited."""

import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedloom.audit import export, read_roots, verify
from fedloom.network import Network
from scripts.drills import tiny_job
from scripts.drills.cluster import JobCluster, create_cluster
from scripts.drills.faults import FAULTS, STEPS, FaultContext
from scripts.drills.invariants import InvariantChecker, InvariantError
from scripts.drills.links import NetworkLinks

MEMORY_LIMIT_BYTES = 2 << 30
_DEADLINE_SECONDS = 4
_DISK_SIZE = "96m"


@dataclass(frozen=True)
class PlannedFault:
    """One injection: a key of `FAULTS`, the entry of `STEPS` that triggers it, and the seed of its random choices."""

    kind: str
    step: str
    seed: int


def plan_faults(kinds: Collection[str], count: int, seed: int) -> list[PlannedFault]:
    """Return `count` faults in random order.

    They are the first `count` of: every kind once, every kill at its other three steps, and a weighted random sample.
    """
    rng = random.Random(seed)
    steps = {kind: rng.sample(STEPS, len(STEPS)) for kind in kinds}
    pairs = [(kind, steps[kind][0]) for kind in kinds]
    pairs += [(kind, steps[kind][index]) for index in (1, 2, 3) for kind in kinds if kind.startswith("kill")]
    weights = [FAULTS[kind].weight + 0.3 for kind in kinds]
    pairs += [(kind, rng.choice(STEPS)) for kind in rng.choices(list(kinds), weights, k=count)]
    return [PlannedFault(kind, step, rng.getrandbits(32)) for kind, step in rng.sample(pairs[:count], count)]


def run_drill(
    network: Network,
    planned_faults: Sequence[PlannedFault],
    directory: Path,
    on_passed: Callable[[PlannedFault, str, float], object],
    links: NetworkLinks | None = None,
) -> int:
    """Inject `planned_faults` in turn into a new job, audit it, and return the number of rounds that were recomputed.

    `on_passed` is called with each fault, its victim and its duration in seconds. The first failed check raises.
    """
    job = tiny_job.build_job(deadline=_DEADLINE_SECONDS)
    with create_cluster(network, job, directory) as cluster, ExitStack() as stack:
        if any(fault.kind == "fill disk" for fault in planned_faults):
            for organisation in network.organisations:
                stack.enter_context(_mount_small_disk(cluster.get_job_directory(organisation)))
        stack.callback(cluster.kill_services)  # Before the disks are unmounted.
        checker = InvariantChecker(cluster)
        cluster.memory_limit_bytes = MEMORY_LIMIT_BYTES
        cluster.namespace_hooks = {name: links.get_namespace_hook(name) for name in network.organisations if links}
        cluster.start_services()
        cluster.propose_job()
        cluster.wait_for_final_round(1)
        for fault in planned_faults:
            started_at, rng = time.monotonic(), random.Random(fault.seed)
            victim = rng.choice(network.organisations)
            FAULTS[fault.kind].inject(FaultContext(cluster, checker, rng, victim, fault.step, links))
            checker.wait_until_healthy()
            checker.compare_peers()
            on_passed(fault, victim, time.monotonic() - started_at)
        cluster.cancel_job()
        checker.compare_peers(all_rounds=True)
        return _audit_job(cluster)


def can_mount() -> bool:
    """Return whether this process can mount a tmpfs. In a container, even root often cannot."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            with _mount_small_disk(Path(directory, "disk")):
                return True
        except (OSError, subprocess.CalledProcessError):
            return False


def _audit_job(cluster: JobCluster) -> int:
    """Audit the job from only the first organisation's peer and store, and return the number of recomputed rounds."""
    bundle_directory = cluster.directory / "audit"
    export(cluster.ledger, bundle_directory, [cluster.stores[cluster.ledger.organisation]])
    audit = verify(bundle_directory, roots=read_roots([cluster.network.directory]))
    if not audit.passed:
        raise InvariantError(f"The audit of {bundle_directory} failed: {audit.failure}")
    return audit.recomputed


@contextmanager
def _mount_small_disk(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True)
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={_DISK_SIZE}", "tmpfs", directory], check=True, capture_output=True
    )
    try:
        yield
    finally:
        subprocess.run(["umount", directory], check=True)
