"""How rules version 1 plans a round. Stored jobs depend on every bit of it, so a change needs a new version."""

from collections.abc import Callable

import numpy as np

from fedloom.aggregation.interface import AggregationPlan, RoundUpdates, get_client_weight
from fedloom.aggregation.state import AggregationReport, ServerState
from fedloom.defences import Candidates, Ruling
from fedloom.defences.registry import apply_defence
from fedloom.job import BaseJob
from fedloom.tensors.exact_math import compute_median, compute_squared_norm, sum_in_order
from fedloom.tensors.update import quantise_tensor
from fedloom.tensors.weighted_sum import round_to_five_bits
from fedloom.tensors.weights import Array, Layout, Weights, flatten_tensor

BUFFER_CLIP_RATIO = 3.0
"""If a defence gives no clip factors for buffers, their changes are clipped to this multiple of the median norm."""
SAMPLE_COUNT_CAP_RATIO = 4.0
"""No client adds more than this multiple of the median to the mean sample count, so a false count has little effect."""


def compute_client_weights(candidates: Candidates) -> Array:
    """Return the weights that `federation.weighting` gives the updates."""
    return np.array([get_client_weight(candidates.job, update) for update in candidates.updates], np.float64)


def plan_aggregation(
    job: BaseJob,
    state: ServerState,
    updates: RoundUpdates,
    compute_weights: Callable[[Candidates], Array] = compute_client_weights,
) -> AggregationPlan:
    """Run the defence, and return the round's report with the weights and clip factors of the accepted updates.

    `compute_weights` supplies the weights if the defence gives none.
    """
    round_number, client_indices, layout = state.round_number + 1, updates.client_indices, updates.layout
    if not client_indices:
        return AggregationPlan(state.build_unchanged_report({}))
    candidates = Candidates(
        job,
        round_number,
        layout,
        client_indices,
        updates.updates,
        state.defence_state,
        shapes={} if job.privacy.merges_tensors else updates.get_shapes(state.model),
        gram_source=updates.compute_gram_matrices,
    )
    ruling = apply_defence(candidates)
    squared_norms = updates.compute_squared_norms()
    accepted = [position for position in range(len(candidates)) if position not in ruling.rejected]
    flags = {} if ruling.flags is None else dict(zip(client_indices, ruling.flags.T, strict=True))
    similarity = _compute_similarity(layout, updates.get_parameters(state.model), squared_norms)
    report = AggregationReport(
        round_number=round_number,
        accepted=tuple(client_indices[position] for position in accepted),
        rejected={client_indices[position]: reason for position, reason in sorted(ruling.rejected.items())},
        flags={client_index: tuple(np.flatnonzero(column).tolist()) for client_index, column in flags.items()},
        similarity=dict(zip(client_indices, similarity, strict=True)),
        mean_sample_count=_compute_mean_sample_count(candidates),
        defence_state=dict(sorted({**state.defence_state, **ruling.defence_state}.items())),
    )
    weights = compute_weights(candidates) if ruling.weights is None else ruling.weights
    clips = _compute_clip_factors(candidates, ruling, squared_norms)
    return AggregationPlan(report, accepted, weights[accepted], clips[:, accepted], ruling.changes)


def _compute_clip_factors(candidates: Candidates, ruling: Ruling, squared_norms: Array) -> Array:
    """Return [tensor, client]: the defence's factors, and the default ones for the buffers that it does not cover."""
    spec, parameter_count = candidates.job.defence.spec, len(candidates.layout.parameters)
    clips = np.ones_like(squared_norms)
    if spec.compares_updates:
        norms = np.sqrt(squared_norms[parameter_count:])
        limits = BUFFER_CLIP_RATIO * compute_median(norms)
        np.divide(limits, norms, out=clips[parameter_count:], where=norms > limits)
    if ruling.clips is not None:
        clips[: len(ruling.clips)] = ruling.clips
    return round_to_five_bits(clips) if spec.quantise_clip_factors else clips


def _compute_mean_sample_count(candidates: Candidates) -> int:
    """Return the capped mean. With equal steps based on it, the clients' total step count is that of FedAvg."""
    return int(sum_in_order(candidates.cap_sample_counts(SAMPLE_COUNT_CAP_RATIO), axis=0) / len(candidates))


def _compute_similarity(layout: Layout, parameters: Weights, squared_norms: Array) -> list[float]:
    """Return each client's `AggregationReport.similarity`. Parameters that are all zero are skipped."""
    total = np.zeros(squared_norms.shape[1])
    for name, change_norms in zip(layout.parameters, squared_norms, strict=False):
        if divisor := compute_squared_norm(quantise_tensor(np.asarray(flatten_tensor(parameters[name]), np.float32))):
            total += change_norms / divisor
    return [float(value) for value in total]
