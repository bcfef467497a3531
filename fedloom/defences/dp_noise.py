"""Weak differential privacy (Sun et al., 2019): clip updates to the median norm, average, and add Gaussian noise."""

from collections.abc import Sequence

import numpy as np

from fedloom.defences.interface import Candidates, Ruling
from fedloom.job.client_sampling import derive_seed
from fedloom.tensors.weights import Array


def filter_updates(candidates: Candidates) -> Ruling:
    """Replace each parameter's change by the clipped mean plus noise of deviation `defence.noise`."""
    noise = candidates.job.defence.noise
    return Ruling(changes=compute_noisy_mean(candidates, range(len(candidates)), 0.002 if noise is None else noise))


def compute_median_norm(candidates: Candidates) -> float:
    """Return the median, over clients, of the norm of all parameters' changes."""
    return float(np.median(np.sqrt(np.diagonal(candidates.model_gram))))


def compute_noisy_mean(candidates: Candidates, positions: Sequence[int], deviation: float) -> dict[str, Array]:
    """Return each parameter's mean change over `positions`, clipped to the median norm, plus Gaussian noise.

    Buffers get no noise, so no variance becomes negative.
    """
    norms = np.sqrt(np.diagonal(candidates.model_gram)).clip(1e-30)
    weights = np.minimum(compute_median_norm(candidates) / norms[positions], 1) / len(positions)
    rng = np.random.default_rng(derive_seed(candidates.job, "noise", candidates.round_number))
    means = {name: weights @ candidates.get_changes(name)[positions] for name in candidates.layout.parameters}
    return {name: rng.normal(mean, deviation) for name, mean in means.items()}
