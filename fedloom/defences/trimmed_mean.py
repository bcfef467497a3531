"""The coordinate-wise trimmed mean (Yin et al., 2018): drop as many values at each end as there may be attackers."""

import numpy as np

from fedloom.defences.interface import Candidates, Ruling
from fedloom.tensors.exact_math import sum_in_order


def filter_updates(candidates: Candidates) -> Ruling:
    """Replace each tensor's change by the mean of the values that remain after trimming."""
    client_count = len(candidates)
    trim_count = candidates.get_attacker_count((client_count - 1) // 2)
    trimmed = (
        (name, np.sort(candidates.get_changes(name), axis=0)[trim_count : client_count - trim_count])
        for name in candidates.layout.averaged
    )
    return Ruling(changes={name: sum_in_order(rows, axis=0) / len(rows) for name, rows in trimmed})
