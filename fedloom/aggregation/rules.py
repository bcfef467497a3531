"""The registry of rules versions.

A job names its version in its proposal, and services and the audit run every version in `RULES`. Any change to the bits
that `compute_round` returns needs a new entry. Released entries never change: `tests/release` pins their digests.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from fedloom.aggregation import fedavg, rules_v1, rules_v2
from fedloom.aggregation.interface import AggregationPlan, RoundUpdates
from fedloom.aggregation.state import ServerState
from fedloom.common.errors import UserError
from fedloom.common.reasons import encode_reason
from fedloom.job import BaseJob
from fedloom.job.client_sampling import sample_by_organisation, sample_clients
from fedloom.tensors.weighted_sum import ChangeBlocks
from fedloom.tensors.weights import Weights

ServerOptimiser = Callable[[BaseJob, ServerState, Mapping[str, ChangeBlocks]], tuple[Weights, Weights]]
"""Maps the mean change of each parameter to the new parameters and the new `ServerState.optimiser_state`."""


@dataclass(frozen=True)
class RoundRules:
    """The steps of a round that may differ between rules versions."""

    plan_aggregation: Callable[[BaseJob, ServerState, RoundUpdates], AggregationPlan]
    step_parameters: ServerOptimiser
    sample_clients: Callable[[BaseJob, int, Mapping[int, str]], list[int]]
    """Maps a round number and each client's organisation, by client index, to the sorted clients of that round."""
    report_format: Literal[1, 2]
    encode_ballot_reason: Callable[[str], str]
    """Maps a `Reason` to the string that a ballot stores."""


RULES: dict[int, RoundRules] = {
    1: RoundRules(rules_v1.plan_aggregation, fedavg.step_parameters, sample_clients, 1, str),
    2: RoundRules(rules_v2.plan_aggregation, fedavg.step_parameters, sample_by_organisation, 2, encode_reason),
}
LATEST_RULES_VERSION = max(RULES)
"""The version of new proposals and of new simulations."""


def get_rules(rules_version: int) -> RoundRules:
    """Return the rules of `rules_version`, or raise UserError if this release does not have them."""
    if rules_version not in RULES:
        raise UserError(f"The job needs rules version {rules_version}, but this release has {sorted(RULES)}. Upgrade.")
    return RULES[rules_version]
