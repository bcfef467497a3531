"""The server optimiser of FedAvg: SGD with a learning rate of 1, and no state."""

from collections.abc import Mapping

from fedloom.aggregation.state import ServerState
from fedloom.job import BaseJob
from fedloom.tensors.weighted_sum import ChangeBlocks, apply_change
from fedloom.tensors.weights import Weights


def step_parameters(
    job: BaseJob, state: ServerState, mean_changes: Mapping[str, ChangeBlocks]
) -> tuple[Weights, Weights]:
    """Return each parameter plus its mean change, and an empty optimiser state."""
    return {name: apply_change(state.model[name], change) for name, change in mean_changes.items()}, {}
