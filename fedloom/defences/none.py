"""No defence: plain FedAvg (McMahan et al., 2017)."""

from fedloom.defences.interface import Candidates, Ruling


def filter_updates(candidates: Candidates) -> Ruling:
    """Accept every update unchanged."""
    return Ruling()
