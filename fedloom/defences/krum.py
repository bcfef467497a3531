"""Krum (Blanchard et al., 2017): keep the one update that is nearest to its n − f − 2 nearest neighbours."""

import numpy as np

from fedloom.common.reasons import Reason, ReasonCode
from fedloom.defences.interface import Candidates, Ruling
from fedloom.tensors.exact_math import compute_distances, sum_in_order
from fedloom.tensors.weights import Array


def filter_updates(candidates: Candidates) -> Ruling:
    """Accept only the best-ranked update."""
    return select_best(candidates, 1)


def get_attacker_count(candidates: Candidates) -> int:
    """Return f, the number of attackers to assume, which is at most (n − 2) / 2."""
    return candidates.get_attacker_count((len(candidates) - 2) // 2)


def select_best(candidates: Candidates, selected_count: int) -> Ruling:
    """Reject all but the `selected_count` best-ranked updates."""
    order = rank_clients(candidates.model_gram, get_attacker_count(candidates))
    return Ruling(
        {
            position: Reason(ReasonCode.KRUM_RANK, rank + 1, len(order))
            for rank, position in enumerate(order)
            if rank >= selected_count
        }
    )


def rank_clients(gram: Array, attacker_count: int) -> list[int]:
    """Return the positions in ascending order of Krum score."""
    nearest_distances = np.sort(compute_distances(gram), axis=1)[:, : max(1, len(gram) - attacker_count - 2) + 1]
    order: list[int] = np.argsort(sum_in_order(nearest_distances * nearest_distances, axis=1), kind="stable").tolist()
    return order
