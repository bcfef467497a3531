"""Defences as a user would write them, and mistakes that a user might make."""

import numpy as np

from fedloom.defences import Ruling

RULING = Ruling()


def build_round_robin():
    """Reject position 0 in round 1, position 1 in round 2, and so on."""

    def filter_updates(candidates):
        (position,) = candidates.defence_state.get(0, (0.0,))
        return Ruling({int(position): "it is excluded in this round"}, defence_state={0: (position + 1,)})

    return filter_updates


def build_with_released_names():
    """Use every name that the first release's `Candidates` and `Ruling` had."""

    def filter_updates(candidates):
        assert candidates.job.defence.name.endswith(":build_with_released_names")
        assert len(candidates) == len(candidates.updates) and tuple(candidates.shapes) == candidates.layout.layers
        assert np.allclose(candidates.layer_grams.sum(axis=0), candidates.model_gram)
        assert np.allclose(candidates.squares, np.diagonal(candidates.grams, axis1=1, axis2=2))
        shape = len(candidates.layout.layers), len(candidates)
        return Ruling(
            rejected={candidates.attackers(most=1): "no"},
            flags=np.ones(shape, bool),
            weights=candidates.samples,
            clips=np.full(shape, 0.5),
            changes={"last": candidates.changes("last")[0]},
            memory={index: (*candidates.memory.get(index, ()), candidates.round) for index in candidates.seats},
        )

    return filter_updates


def build_failing():
    """Raise ValueError."""
    return lambda candidates: np.ones(2) @ np.ones(3)


def build_constant():
    """Return `RULING`, which tests replace."""
    return lambda candidates: RULING


def filter_updates(candidates):
    """Reject the last position. Tests register this module as a built-in defence."""
    return Ruling({len(candidates) - 1: "it is the last"})
