"""The coordinate-wise median (Yin et al., 2018)."""

from fedloom.defences.interface import Candidates, Ruling
from fedloom.tensors.exact_math import compute_median


def filter_updates(candidates: Candidates) -> Ruling:
    """Replace each tensor's change by the coordinate-wise median."""
    return Ruling(
        changes={name: compute_median(candidates.get_changes(name).T)[:, 0] for name in candidates.layout.averaged}
    )
