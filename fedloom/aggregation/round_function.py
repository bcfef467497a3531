"""The round function: from the server state and the permitted updates to the next state and a report."""

from dataclasses import replace

from fedloom.aggregation.interface import AggregationPlan, RoundUpdates
from fedloom.aggregation.rules import get_rules
from fedloom.aggregation.state import AggregationReport, ServerState
from fedloom.job import BaseJob
from fedloom.tensors.update import is_variance
from fedloom.tensors.weighted_sum import apply_change, compute_lower_median


def compute_round(job: BaseJob, state: ServerState, updates: RoundUpdates) -> tuple[ServerState, AggregationReport]:
    """Compute the round after `state`, under the rules of `state.rules_version`. `state` is not modified.

    If no update is accepted, the model and the optimiser state stay as they are.
    """
    # 1. The defence decides on the updates, their weights and their clip factors.
    plan = updates.precomputed_plan or plan_round(job, state, updates)
    report, layout = plan.report, state.layout
    next_state = replace(
        state,
        round_number=report.round_number,
        mean_sample_count=report.mean_sample_count,
        defence_state=report.defence_state,
    )
    if not plan.accepted_positions:
        return next_state, report

    # 2. Each tensor's change is the weighted mean, unless the defence computed one.
    changes = updates.compute_mean_changes(plan)
    changes |= {name: [(slice(None), change)] for name, change in plan.changes.items()}

    # 3. The server optimiser steps the parameters.
    parameter_changes = {name: changes[name] for name in layout.parameters}
    parameters, optimiser_state = get_rules(state.rules_version).step_parameters(job, state, parameter_changes)
    model = {**state.model, **parameters}

    # 4. Buffers take their change directly, integer buffers take the median, and tied weights follow their tensor.
    for name in layout.buffers:
        model[name] = apply_change(state.model[name], changes[name])
        if is_variance(name):
            model[name][model[name] < 0] = 0
    accepted = [updates.updates[position] for position in plan.accepted_positions]
    for name in accepted[0].integer_buffers:
        model[name] = compute_lower_median([update.integer_buffers[name] for update in accepted])
    model |= {alias: model[name] for alias, name in layout.tied_weights}
    return replace(next_state, model=model, optimiser_state=optimiser_state), report


def plan_round(job: BaseJob, state: ServerState, updates: RoundUpdates) -> AggregationPlan:
    """Run the first step of `compute_round` alone. A secret-shared round needs the plan before its sum exists."""
    rules = get_rules(state.rules_version)
    plan = updates.constrain_plan(rules.plan_aggregation(job, state, updates))
    return replace(plan, report=plan.report.model_copy(update={"format": rules.report_format}))
