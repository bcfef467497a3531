"""Upper bounds on the ε of a sequence of Poisson-subsampled Gaussian mechanisms, from Opacus's accountants.

Opacus's `PRVAccountant` sizes its grid by the step count and the privacy loss, both of which a proposer controls, and
it needs gigabytes for large values. So this module runs the same steps (Gopi et al., NeurIPS 2021) on a bounded grid.
"""

import math
import warnings
from functools import lru_cache

import numpy as np
from opacus.accountants.analysis import prv, rdp
from scipy.fft import next_fast_len  # type: ignore[import-untyped]

from fedloom.tensors.weights import Array
from fedloom.training.dp.account_file import StepCounts

_History = tuple[tuple[float, float, int], ...]
"""Sorted rows of noise multiplier, sampling rate and step count."""

_RENYI_ORDERS = [*range(2, 33), 40, 48, 64, 96, 128, 256, 512]
"""Integers only: for a fractional order Opacus sums an infinite series, which converges slowly with much noise."""
_MIN_EPSILON_ERROR, _MAX_EPSILON_ERROR = 0.01, 1.0
"""The PRV bound's discretisation error. The lower limit is Opacus's default, and its analysis holds up to the upper."""
_DELTA_ERROR_FRACTION = 0.001
_MIN_PRV_DELTA = 1e-8
"""Below this δ, the rounding errors of a float64 FFT are no longer negligible."""
_MAX_PRV_LOSS = 256
"""The largest privacy loss on the grid. Opacus exponentiates it."""
_MAX_PRV_ROWS = 32
_MAX_GRID_POINTS = 1 << 19
"""The limit on the number of rows times the size of the grid, which bounds both time and memory."""


def compute_epsilon(step_counts: StepCounts, delta: float) -> float:
    """Return the smaller of the PRV and the Rényi bound on the ε of `step_counts` at `delta`."""
    history = _to_history(step_counts)
    return min(_compute_renyi_bound(history, delta), _compute_prv_bound(history, delta)) if history else 0.0


def is_within_budget(step_counts: StepCounts, epsilon: float, delta: float) -> bool:
    """Return whether `compute_epsilon` is at most `epsilon`. The slower PRV bound is computed only if it decides."""
    history = _to_history(step_counts)
    return (
        not history or _compute_renyi_bound(history, delta) <= epsilon or _compute_prv_bound(history, delta) <= epsilon
    )


def _to_history(step_counts: StepCounts) -> _History:
    return tuple(sorted((noise, rate, count) for (noise, rate), count in step_counts.items() if rate and count))


def _compute_renyi_bound(history: _History, delta: float) -> float:
    total = sum(float(count) * _compute_step_divergences(noise, rate) for noise, rate, count in history)
    with warnings.catch_warnings(action="ignore"):  # Opacus warns that more orders would give a tighter bound
        return max(float(rdp.get_privacy_spent(orders=_RENYI_ORDERS, rdp=total, delta=delta)[0]), 0.0)


@lru_cache(4096)
def _compute_step_divergences(noise: float, sampling_rate: float) -> Array:
    """Return one step's Rényi divergence at each order."""
    divergences: Array = rdp.compute_rdp(q=sampling_rate, noise_multiplier=noise, steps=1, orders=_RENYI_ORDERS)
    return divergences


@lru_cache(1024)
def _compute_prv_bound(history: _History, delta: float) -> float:
    """Return the PRV accountant's upper bound, or infinity where it is unreliable or too expensive."""
    if delta < _MIN_PRV_DELTA or len(history) > _MAX_PRV_ROWS:
        return math.inf
    delta_error, total_steps = delta * _DELTA_ERROR_FRACTION, sum(count for _, _, count in history)
    tail_bounds = [_compute_renyi_bound(((*row[:2], 1),), delta_error / (8 * total_steps)) for row in history]
    max_loss = max(_compute_renyi_bound(history, delta_error / 4), *tail_bounds) + 3 + _MAX_EPSILON_ERROR
    if not max_loss <= _MAX_PRV_LOSS:
        return math.inf
    # Both parameters of the grid are rounded in the safe direction, so that successive rounds reuse `_discretise_step`.
    max_loss = 4 * math.ceil(max_loss / 4)
    error_per_mesh = math.sqrt(2 ** math.ceil(math.log2(total_steps)) * math.log(12 / delta_error) / 2)
    mesh_size = max(_MIN_EPSILON_ERROR / error_per_mesh, 2 * max_loss * max(len(history), 2) / _MAX_GRID_POINTS)
    if (epsilon_error := mesh_size * error_per_mesh) > _MAX_EPSILON_ERROR:
        return math.inf
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            steps = [_discretise_step(noise, rate, max_loss, mesh_size) for noise, rate, _ in history]
            composition = prv.compose_heterogeneous(steps, [count for _, _, count in history])
            upper_bound = float(composition.compute_epsilon(delta, delta_error, epsilon_error)[2])
    except (RuntimeError, ValueError):  # Opacus has detected a numerical error.
        return math.inf
    return max(upper_bound, 0.0) if math.isfinite(upper_bound) else math.inf


@lru_cache(_MAX_PRV_ROWS)
def _discretise_step(noise: float, sampling_rate: float, max_loss: float, mesh_size: float) -> prv.DiscretePRV:
    """Return the distribution of one step's privacy loss, on a grid from -`max_loss` to `max_loss`."""
    half_size = next_fast_len(math.ceil(max_loss / mesh_size) + 1, real=True) - 1
    domain = prv.Domain(-half_size * mesh_size, (half_size + 1) * mesh_size, 2 * half_size + 2)
    loss = prv.PoissonSubsampledGaussianPRV(sampling_rate, noise)
    return prv.discretize(prv.TruncatedPrivacyRandomVariable(loss, domain.t_min, domain.t_max), domain)
