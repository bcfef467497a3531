"""Multi-Krum (Blanchard et al., 2017): average the n − f updates that Krum ranks best."""

from fedloom.defences import krum
from fedloom.defences.interface import Candidates, Ruling


def filter_updates(candidates: Candidates) -> Ruling:
    """Reject the f worst-ranked updates."""
    return krum.select_best(candidates, len(candidates) - krum.get_attacker_count(candidates))
