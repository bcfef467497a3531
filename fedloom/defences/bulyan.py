"""Bulyan (El Mhamdi et al., 2018): select n − 2f updates by Krum, and average the n − 4f values nearest the median."""

import numpy as np

from fedloom.common.reasons import Reason, ReasonCode
from fedloom.defences import krum
from fedloom.defences.interface import Candidates, Ruling
from fedloom.tensors.exact_math import compute_median, sum_in_order


def filter_updates(candidates: Candidates) -> Ruling:
    """Reject the updates that iterated Krum does not select, and average the others coordinate by coordinate."""
    client_count, gram = len(candidates), candidates.model_gram
    attacker_count = candidates.get_attacker_count((client_count - 1) // 4)
    remaining, selected = list(range(client_count)), []
    for _ in range(client_count - 2 * attacker_count):
        selected.append(remaining.pop(krum.rank_clients(gram[np.ix_(remaining, remaining)], attacker_count)[0]))
    changes, averaged_count = {}, client_count - 4 * attacker_count
    for name in candidates.layout.averaged:
        values = candidates.get_changes(name)[sorted(selected)].T
        nearest = np.argsort(np.abs(values - compute_median(values)), axis=1, kind="stable")[:, :averaged_count]
        changes[name] = sum_in_order(np.take_along_axis(values, nearest, axis=1), axis=1) / averaged_count
    return Ruling(dict.fromkeys(remaining, Reason(ReasonCode.BULYAN)), changes=changes)
