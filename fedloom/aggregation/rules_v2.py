"""How rules version 2 plans a round. Its defences are those of version 1."""

from fedloom.aggregation import rules_v1
from fedloom.aggregation.interface import AggregationPlan, RoundUpdates
from fedloom.aggregation.state import ServerState
from fedloom.defences import Candidates
from fedloom.job import BaseJob
from fedloom.tensors.weights import Array

WEIGHT_CAP_RATIO = 4.0
"""Under a ledger's defences, no sample count weighs more than this multiple of the median, so a false one cannot bypass
the defence. Plain FedAvg has no cap: any update can dominate it by its scale alone."""


def plan_aggregation(job: BaseJob, state: ServerState, updates: RoundUpdates) -> AggregationPlan:
    """Reject all updates if they are one-sided, without running the defence. Otherwise plan with capped weights."""
    if updates.participation and (reason := updates.participation.find_imbalance(updates.client_indices)):
        return AggregationPlan(state.build_unchanged_report(dict.fromkeys(updates.client_indices, reason)))
    return rules_v1.plan_aggregation(job, state, updates, _compute_capped_weights)


def _compute_capped_weights(candidates: Candidates) -> Array:
    job = candidates.job
    if job.federation.weighting == "samples" and job.defence.spec.compares_updates and not job.defence.inexact_reason:
        return candidates.cap_sample_counts(WEIGHT_CAP_RATIO)
    return rules_v1.compute_client_weights(candidates)
