"""The slow ramp of `attack.ramp_rounds`, against defences that compare a client with its own history.

It applies to every attack: the submitted update moves linearly from the honest one to the malicious one.
"""

import numpy as np

from fedloom.experiments.attacks.context import AttackContext
from fedloom.job.client_sampling import derive_seed
from fedloom.tensors.weights import Weights


def apply_ramp(context: AttackContext, weights: Weights, sample_count: int) -> tuple[Weights, int]:
    """Return the malicious `weights` and `sample_count`, interpolated from the honest ones by this round's strength.

    Integer buffers stay honest until the strength is 1.
    """
    if (strength := _compute_strength(context)) == 1:
        return weights, sample_count
    honest_weights, honest_count = context.honest_weights, len(context.samples)
    with np.errstate(invalid="ignore"):  # A buffer may hold constant infinities, whose change `make_update` zeroes.
        interpolated = {
            name: honest_weights[name] + strength * (weights[name] - honest_weights[name])
            for name in context.torch_model.layout.averaged
        }
    return {**honest_weights, **interpolated}, round(honest_count + strength * (sample_count - honest_count))


def _compute_strength(context: AttackContext) -> float:
    """Return k / `attack.ramp_rounds` in the k-th attacked round, and 1 after the ramp or without one."""
    ramp_rounds = context.attack.ramp_rounds or 1
    for step in range(1, ramp_rounds):
        round_number = context.attack.start_round + step - 1
        # A `TrainingTask` has no round number, but its seed identifies the round.
        if context.seed == derive_seed(context.job, "train", round_number, context.client_index):
            return step / ramp_rounds
    return 1
