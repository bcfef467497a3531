"""Records when each round of a job becomes final."""

import json
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from fedloom.ledger.profile import MAIN_CHANNEL
from scripts.drills.cluster import JobCluster


@contextmanager
def record_finalisation_times(cluster: JobCluster) -> Iterator[list[float]]:
    """Yield a growing list with the time of each round's second attestation. Enter it before proposing the job."""
    finalisation_times, attestations = list[float](), Counter[int]()

    def record_attestations() -> None:
        for event in events:
            if event.name == "Attest":
                attestations[round_number := json.loads(event.payload)["round"]] += 1
                if attestations[round_number] == 2:
                    finalisation_times.append(time.perf_counter())

    with cluster.ledger.client.events(MAIN_CHANNEL) as events:
        threading.Thread(target=record_attestations, daemon=True).start()
        yield finalisation_times
