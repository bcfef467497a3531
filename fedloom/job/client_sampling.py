"""Deterministic client sampling and seed derivation."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from fedloom.job import BaseJob


def sample_clients(job: BaseJob, round_number: int, client_indices: Iterable[int]) -> list[int]:
    """Return the sorted indices of the clients that train in `round_number` under rules version 1.

    An experiment's active attackers are always included. The others are ranked by a hash, so every machine computes
    the same sample.
    """
    attackers = job.attack.get_active_attackers(round_number) if job.attack else ()
    ranked = sorted(
        client_indices, key=lambda index: (index not in attackers, derive_seed(job, "select", round_number, index))
    )
    return sorted(ranked[: job.clients_per_round])


def sample_by_organisation(job: BaseJob, round_number: int, client_organisations: Mapping[int, str]) -> list[int]:
    """Return the sorted indices of the clients that train in `round_number` under rules version 2.

    The organisations get parts of the sample that are as equal as their sizes allow, whatever the seed. Each cycles
    through its clients in an order that the seed sets. An experiment's active attackers are always included.
    """
    groups: dict[str, list[int]] = {}
    for client_index, organisation in sorted(client_organisations.items()):
        groups.setdefault(organisation, []).append(client_index)
    sizes = [len(group) for group in groups.values()]
    starts, stops = (_count_samples(sizes, job.clients_per_round, count) for count in (round_number - 1, round_number))
    selected: set[int] = set()
    for group, start, stop in zip(groups.values(), starts, stops, strict=True):
        cycle = sorted(group, key=lambda client_index: derive_seed(job, "cycle", client_index))
        selected.update(cycle[position % len(cycle)] for position in range(start, stop))
    return sorted(_include_attackers(job, round_number, client_organisations, selected))


def derive_seed(job: BaseJob, *purpose: str | int) -> int:
    """Derive a 63-bit seed from `job.seed` and `purpose`, such as one client's training in one round.

    Each purpose has an independent seed, so results do not depend on the order of execution.
    """
    text = "/".join(map(str, (job.seed, *purpose)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1


def _count_samples(sizes: Sequence[int], sample_size: int, round_count: int) -> list[int]:
    """Return how many clients each organisation has had sampled, in total, after `round_count` rounds.

    In a round each gets `level` clients, or all that it has. The remainder goes round-robin to the larger ones.
    """
    level = 0
    while level < max(sizes, default=0) and sum(min(size, level + 1) for size in sizes) <= sample_size:
        level += 1
    remainder = sample_size - sum(min(size, level) for size in sizes)
    counts = [min(size, level) * round_count for size in sizes]
    larger_indices = [index for index, size in enumerate(sizes) if size > level]
    for offset, index in enumerate(larger_indices):
        counts[index] += len(range(offset, remainder * round_count, len(larger_indices)))
    return counts


def _include_attackers(
    job: BaseJob, round_number: int, client_organisations: Mapping[int, str], selected: set[int]
) -> set[int]:
    """Replace an honest client by each active attacker that is not `selected`, in its own organisation if possible."""
    attackers = client_organisations.keys() & (job.attack.get_active_attackers(round_number) if job.attack else ())
    for attacker in sorted(attackers - selected):
        counts = Counter(client_organisations[client_index] for client_index in selected)
        *_, replaced = max(
            (
                client_organisations[client_index] == client_organisations[attacker],
                counts[client_organisations[client_index]],
                derive_seed(job, "replace", round_number, client_index),
                client_index,
            )
            for client_index in selected - attackers
        )
        selected = selected - {replaced} | {attacker}
    return selected
