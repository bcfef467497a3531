"""Under rules version 2, exclusions cannot hand a round to one organisation, and one member cannot freeze the model."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedloom
from fedloom.aggregation import Participation, PlaintextUpdates, ServerState, compute_round
from fedloom.audit import export, verify
from fedloom.common.reasons import Reason, ReasonCode
from fedloom.ledger.contract import Contract
from fedloom.metrics.rejection_reasons import BUDGET_SPENT_REASON, NO_FAULT_REASONS, UNREADABLE_SHARE_REASON
from fedloom.tensors.update import WITHHELD_FILE
from scripts.drills import tiny_job
from scripts.drills.byzantine import wrap_attribute
from scripts.drills.cluster import AGGREGATOR, create_cluster
from tests.core import synthetic_rounds
from tests.core.synthetic_rounds import INITIAL_MODEL, LAYOUT, make_honest_rows, make_job, make_updates
from tests.privacy import models
from tests.services.manual_node import encode_update, start_without_org3, submit_update

ALONE, TOO_FEW, MAJORITY = (
    Reason(code)
    for code in (ReasonCode.SINGLE_ORGANISATION, ReasonCode.TOO_FEW_PERMITTED, ReasonCode.MAJORITY_BY_EXCLUSION)
)
UPDATES = make_updates(make_honest_rows(20))
ORGANISATION_STATES = st.text("PX-", min_size=1, max_size=4)


@pytest.fixture(autouse=True)
def repository_working_directory(monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)


def compute_described_round(description, state=None, has_disputes=False):
    """Compute a round in which a word is an organisation, and a letter a client: Permitted, eXcluded or absent (-)."""
    clients = [(f"Org{index}", letter) for index, word in enumerate(description.split()) for letter in word]
    participation = Participation(
        {index: organisation for index, (organisation, _) in enumerate(clients)},
        frozenset(index for index, (_, letter) in enumerate(clients) if letter != "-"),
        has_disputes,
    )
    permitted = {index: UPDATES[index] for index, (_, letter) in enumerate(clients) if letter == "P"}
    state = state or ServerState(LAYOUT, INITIAL_MODEL, 2)
    return compute_round(make_job("default"), state, PlaintextUpdates(LAYOUT, permitted, participation))


def moves_model(description):
    return compute_described_round(description)[0].model is not INITIAL_MODEL


@pytest.mark.parametrize(
    ("description", "reason"),
    [
        pytest.param("PPPP XXX", ALONE, id="a member refuses the other's updates"),
        pytest.param("PPPP XXX ---", ALONE, id="the same after the third has left"),
        pytest.param("PPPP --- ---", ALONE, id="a tiny deadline"),
        pytest.param("PPPP XXX XXX", ALONE, id="a min_accuracy that only the proposer passes"),
        pytest.param("PPPP PXX XXX", TOO_FEW, id="one other update passes too"),
        pytest.param("PPPP PXX PXX", MAJORITY, id="two other updates pass too"),
        pytest.param("PPXX PPP", MAJORITY, id="the smaller member refuses just enough"),
        pytest.param("PPXX PPP ---", MAJORITY, id="the smaller member does so after the third has left"),
        pytest.param("PP PP XX XX --", TOO_FEW, id="two of five collude while one is gone"),
    ],
)
def test_a_one_sided_round_keeps_the_model_and_the_defence_state_and_blames_no_node(description, reason):
    state, _ = compute_described_round("PPPP PPP PPP")

    next_state, report = compute_described_round(description, state)

    assert next_state.model is state.model
    assert (next_state.defence_state, next_state.mean_sample_count) == (state.defence_state, state.mean_sample_count)
    assert (report.round_number, report.accepted, set(report.rejected.values())) == (2, (), {reason})
    assert len(report.rejected) == description.count("P") and reason in NO_FAULT_REASONS


@pytest.mark.parametrize(
    "description",
    [
        pytest.param("PPPP PPP ---", id="one organisation is down"),
        pytest.param("PPPP P-- P--", id="nodes of two organisations are down"),
        pytest.param("PPPP PPP", id="one organisation declined"),
        pytest.param("PPPP PPX", id="one organisation declined and an attacker is refused"),
        pytest.param("PPPP PPX PPX", id="two attackers are refused"),
        pytest.param("PP P P", id="2, 1 and 1 nodes"),
        pytest.param("PP P X", id="an organisation's only node is refused"),
        pytest.param("PPX", id="one organisation has all nodes"),
        pytest.param("P", id="one client"),
        pytest.param("P P", id="two clients"),
    ],
)
def test_an_ordinary_round_moves_the_model(description):
    assert moves_model(description)


@given(st.lists(st.integers(1, 6), min_size=2, max_size=2), ORGANISATION_STATES)
def test_one_of_three_members_cannot_freeze_the_model_through_its_own_updates(honest_sizes, dishonest):
    assert moves_model(" ".join([*("P" * size for size in honest_sizes), dishonest]))


@given(st.lists(ORGANISATION_STATES, min_size=2, max_size=5))
def test_exclusions_give_no_more_than_the_absence_of_one_organisations_nodes(words):
    if moves_model(" ".join(words)):
        permitted = Counter({index: word.count("P") for index, word in enumerate(words)})
        (leader, count), submitted_count = (
            permitted.most_common(1)[0],
            sum(len(word.replace("-", "")) for word in words),
        )
        assert count < permitted.total()
        if 2 * count > permitted.total() and 2 * len(words[leader].replace("-", "")) <= submitted_count:
            assert sum("X" in word for word in words) == 1 and sum(bool(word.strip("-")) for word in words) >= 3


def test_a_disputed_share_cannot_give_a_majority_even_if_only_one_organisation_loses_updates():
    assert set(compute_described_round("PPPP XXX PPP", has_disputes=True)[1].rejected.values()) == {MAJORITY}


@pytest.mark.parametrize("defence", ["fld", "multi-krum"])
def test_a_false_sample_count_weighs_at_most_four_medians(defence):
    job, rows = make_job(defence, federation__weighting="samples", defence__attackers=1), make_honest_rows(9)
    client_index = synthetic_rounds.run_round(job, rows)[1].accepted[0]
    inflated, capped, lower = (
        synthetic_rounds.run_round(job, rows, sample_counts=np.where(np.arange(9) == client_index, count, 100))[0]
        for count in (10**6, 400, 300)
    )
    assert inflated.tolist() == capped.tolist() != lower.tolist()


def refuse_updates_of(client_indices):
    """Make an aggregator refuse the updates of `client_indices`."""

    def permit_updates(original, contract, *arguments, **keywords):
        return original(contract, *arguments, **keywords | {"refused": dict.fromkeys(client_indices, "malformed")})

    wrap_attribute(Contract, "permit_updates", permit_updates)


def build_job(client_count=10):
    job = tiny_job.build_job(rounds=1)
    job["data"]["clients"] = client_count
    return job


def audit_cluster(cluster, directory):
    export(cluster.ledger, directory, [cluster.open_blob_store(name) for name in cluster.ledger.get_job().members])
    return verify(directory)


def test_a_member_that_refuses_the_other_members_updates_does_not_decide_the_model(network, tmp_path):
    with create_cluster(network, build_job(), tmp_path / "cluster") as cluster:
        start_without_org3(cluster)
        cluster.start_services("Org1", AGGREGATOR, partial(refuse_updates_of, [4, 5, 6]))
        for client_index in range(7):
            submit_update(cluster, client_index, encode_update(cluster, client_index))

        record, audit = cluster.wait_for_final_round(1), audit_cluster(cluster, tmp_path / "audit")

    assert record.permitted == [0, 1, 2, 3]
    assert record.result.model_digest == record.previous_model_digest
    assert (audit.failure, audit.recomputed) == (None, 1)
    assert any(ALONE in reason for reason in audit.contributors[0].rejections)


@pytest.mark.parametrize(
    "contents",
    [
        pytest.param(dict.fromkeys([7, 8, 9], b"malformed"), id="one member's malformed updates"),
        pytest.param(dict.fromkeys([5, 6, 8, 9], WITHHELD_FILE), id="spent budgets in two members"),
    ],
)
def test_a_round_moves_the_model_despite(contents, network, tmp_path):
    with create_cluster(network, build_job(), tmp_path / "cluster") as cluster:
        cluster.start_services(None, AGGREGATOR)
        cluster.propose_job()
        for client_index in range(10):
            submit_update(cluster, client_index, contents.get(client_index) or encode_update(cluster, client_index))

        record, audit = cluster.wait_for_final_round(1), audit_cluster(cluster, tmp_path / "audit")

    assert record.result.model_digest != record.previous_model_digest
    assert {index: reason == BUDGET_SPENT_REASON for index, reason in record.refused.items()} == {
        index: content == WITHHELD_FILE for index, content in contents.items()
    }
    assert (audit.failure, audit.recomputed) == (None, 1)


def test_claiming_that_a_share_is_unreadable_gives_no_majority(network, tmp_path):
    job = models.make_job_settings(rounds=1, privacy={"mode": "secret-shared"}, defence={"name": "none"}, clients=10)
    with create_cluster(network, job, tmp_path / "cluster") as cluster:
        cluster.start_services()
        cluster.start_services("Org1", AGGREGATOR, partial(refuse_updates_of, [4, 5, 6]))
        cluster.propose_job()

        record, audit = cluster.wait_for_final_round(1, 3), audit_cluster(cluster, tmp_path / "audit")

    assert (record.permitted, record.result.model_digest) == (list(range(10)), record.previous_model_digest)
    assert (audit.failure, audit.recomputed) == (None, 1)
    assert any(UNREADABLE_SHARE_REASON in reason for reason in audit.contributors[4].rejections)
    assert any(MAJORITY in reason for reason in audit.contributors[0].rejections)


def test_simulate_and_run_keep_the_model_if_only_one_organisation_passes_min_accuracy(network, tmp_path):
    job = tiny_job.build_job(rounds=2, min_accuracy=0.3) | {
        "train": {"epochs": 20, "learning_rate": 0.1},
        "attack": {"name": "label-flip", "clients": [1, 2], "start_round": 2, "scale": 1e9, "poisoned_share": 1.0},
    }
    job["data"] |= {"clients": 3, "samples_per_client": 100, "test_samples": 300}

    simulated = fedloom.simulate(job, tmp_path / "simulated", workers=1)
    hosted = fedloom.run(job, tmp_path / "hosted", network=network.directory)

    for first, second in (simulated.rounds, hosted.rounds):
        assert first.model_sha256 == second.model_sha256 == simulated.model_sha256
        assert (len(first.accepted), second.accepted, second.rejected["0"]) == (3, [], ALONE)
    assert "%, below 30.0%" in simulated.rounds[1].rejected["1"]
    assert hosted.rounds[1].rejected["1"] == Reason(ReasonCode.BELOW_MIN_ACCURACY)
    assert verify(tmp_path / "hosted/audit").recomputed == 2
    chain = b"".join(path.read_bytes() for path in (tmp_path / "hosted/audit").rglob("*") if path.is_file())
    assert b'"1": "below_min_accuracy"' in chain
    assert b"measured_accuracy" not in chain and b"below 30.0%" not in chain
    assert any("%, below 30.0%" in log.read_text() for log in (tmp_path / "hosted").rglob("*.log"))
