"""`compute_round` with a second rules version, whose server optimiser has state, on every source of updates."""

from dataclasses import replace

import numpy as np
import pytest

from fedloom import UserError
from fedloom.aggregation import RULES, AggregationReport, PlaintextUpdates, ServerState, compute_round
from fedloom.aggregation.streaming import StreamingUpdates
from fedloom.job.defence import DEFENCES
from fedloom.tensors import weights
from fedloom.tensors.weighted_sum import apply_change
from tests.core.synthetic_rounds import (
    INITIAL_MODEL,
    LAYOUT,
    MEAN,
    assert_close,
    get_slice,
    make_honest_rows,
    make_job,
    make_updates,
)
from tests.privacy import protocol

ROWS = make_honest_rows(3)
SECOND_VERSION = max(RULES) + 1


def step_with_momentum(job, state, mean_changes):
    """A server optimiser with learning rate 2 and momentum 0.5."""
    velocities = {
        name: state.optimiser_state.get(name, 0) / 2 + np.concatenate([block for _, block in change])
        for name, change in mean_changes.items()
    }
    parameters = {name: apply_change(state.model[name], [(slice(None), 2 * velocities[name])]) for name in velocities}
    return parameters, velocities


@pytest.fixture
def second_version(monkeypatch):
    monkeypatch.setitem(RULES, SECOND_VERSION, replace(RULES[1], step_parameters=step_with_momentum))
    return SECOND_VERSION


def make_round_updates(source, job, state):
    updates = make_updates(ROWS, sample_counts=[10, 30, 5000])
    if source == "plaintext":
        return PlaintextUpdates(LAYOUT, updates)
    if source == "paillier":
        pytest.importorskip("gmpy2")
        from fedloom.experiments.paillier.masked_fld import PaillierUpdates

        return PaillierUpdates(LAYOUT, updates)
    stream = StreamingUpdates(job, state)
    for client_index, update in updates.items():
        stream.add_update(client_index, update)
    return stream


@pytest.mark.parametrize("source", ["plaintext", "streaming", "paillier"])
def test_a_second_rules_version_runs_beside_the_first(second_version, source):
    job, mean = make_job(), ROWS.mean(axis=0)
    states = {version: ServerState(LAYOUT, INITIAL_MODEL, version) for version in (1, second_version)}
    for _ in range(2):
        states = {
            version: compute_round(job, state, make_round_updates(source, job, state))[0]
            for version, state in states.items()
        }
    for version, step_total in ((1, 2), (second_version, 2 + 3)):
        assert (states[version].rules_version, states[version].round_number) == (version, 2)
        assert_close(states[version].model["first"], 1 + step_total * mean[get_slice("first")])
        assert_close(states[version].model[MEAN], 1 + 2 * mean[get_slice(MEAN)])


def test_a_second_rules_version_applies_to_secret_shared_rounds(second_version):
    job = protocol.make_secure_job()
    updates, state = protocol.make_random_updates(job, [1] * 9), replace(protocol.INITIAL_STATE, rules_version=1)
    first_model, _ = protocol.InProcessRound(job, updates, state=state).compute_result()

    state = replace(state, rules_version=second_version)
    model, _ = protocol.InProcessRound(job, updates, state=state).compute_result()

    assert_close(model["a.weight"] - 1, 2 * (first_model["a.weight"] - 1), 1e-6)
    assert weights.to_bytes(model) == weights.to_bytes(protocol.simulate_round(job, updates, state)[0])


@pytest.mark.parametrize("defence", DEFENCES)
def test_version_2_gives_the_model_and_the_reasons_of_version_1(defence):
    rows = make_honest_rows(7) / 256
    rows[2] *= 256
    updates = PlaintextUpdates(LAYOUT, make_updates(rows, sample_counts=range(10, 17)))
    job = make_job(defence, federation__weighting="samples")

    (first, first_report), (second, second_report) = (
        compute_round(job, ServerState(LAYOUT, INITIAL_MODEL, version), updates) for version in (1, 2)
    )

    assert weights.to_bytes(first.model) == weights.to_bytes(second.model)
    assert AggregationReport.from_bytes(second_report.to_bytes()) == first_report.model_copy(update={"format": 2})
    assert b"custom" not in second_report.to_bytes()


def test_an_unregistered_rules_version_is_refused():
    with pytest.raises(UserError, match=f"needs rules version {SECOND_VERSION}.*Upgrade"):
        compute_round(make_job(), ServerState(LAYOUT, INITIAL_MODEL, SECOND_VERSION), PlaintextUpdates(LAYOUT, {}))


def test_the_next_state_equals_the_one_rebuilt_from_the_model_and_the_report():
    job, state = make_job("default"), ServerState(LAYOUT, INITIAL_MODEL, 1)
    next_state, report = compute_round(job, state, make_round_updates("plaintext", job, state))
    assert next_state.defence_state and next_state == ServerState.from_report(LAYOUT, next_state.model, report, 1)


def test_streamed_updates_are_weighted_by_capped_sample_counts():
    job = make_job(federation__weighting="samples", federation__max_samples=60)
    state = ServerState(LAYOUT, INITIAL_MODEL, 1)
    next_state, _ = compute_round(job, state, make_round_updates("streaming", job, state))
    assert_close(next_state.model["last"] - 1, np.average(ROWS, axis=0, weights=[10, 30, 60])[get_slice("last")])


@pytest.mark.parametrize("defence", ["krum", "tests.defences.custom_defences:build_round_robin"])
def test_streamed_updates_refuse_a_defence_that_compares_or_rejects_them(defence):
    job, state = make_job(defence), ServerState(LAYOUT, INITIAL_MODEL, 1)
    with pytest.raises(ValueError, match="compares_updates=True"):
        compute_round(job, state, make_round_updates("streaming", job, state))
