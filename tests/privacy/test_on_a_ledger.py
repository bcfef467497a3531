import shutil
from contextlib import ExitStack

import numpy as np
import pytest
from scipy import stats

import fedloom
from fedloom.aggregation import AggregationReport
from fedloom.aggregation.secure import keys
from fedloom.aggregation.secure.grouping import TensorGrouping
from fedloom.aggregation.secure.secret_sharing import decode_shared_update
from fedloom.aggregation.secure.transcript import TOO_LARGE_REASON
from fedloom.audit import export, verify
from fedloom.audit.bundle import get_update_path
from fedloom.ledger.store.blob_store import MODELS, get_updates_namespace
from fedloom.metrics.rejection_reasons import UNREADABLE_SHARE_REASON
from fedloom.metrics.rejection_tracker import RejectionTracker
from fedloom.protocol.status_messages import describe_blocked_step
from fedloom.tensors import weights
from fedloom.tensors.update import make_label
from fedloom.training import devices
from fedloom.training.client import TrainingClient
from scripts.drills.cluster import AGGREGATOR, NODES, create_cluster
from tests.privacy import fault_injection, models

SECRET_SHARED = {"mode": "secret-shared"}


@pytest.fixture
def cluster_factory(tmp_path):
    with ExitStack() as stack:
        yield lambda network, job: stack.enter_context(create_cluster(network, job, tmp_path / "cluster"))


def read_report(cluster, round_number):
    round_record = cluster.wait_for_final_round(round_number, attestation_count=3)
    assert not round_record.dissenters
    return AggregationReport.from_bytes(
        (cluster.get_job_directory("Org1") / MODELS / round_record.result.report_digest).read_bytes()
    )


def run_audit(cluster, directory):
    export(cluster.ledger, directory, [cluster.open_blob_store("Org1")])
    return verify(directory)


@pytest.mark.parametrize(
    ("ledger_type", "defence", "attack", "attackers"),
    [
        ("fabric", "default", "constrain-and-scale", [0, 1]),
        ("fabric", "fld", "dba", [0, 1, 4, 7]),
        ("fabric", "default", "critical-layers", [0, 5]),
        ("embedded", "fld", "constrain-and-scale", [0, 1]),
    ],
)
def test_a_job_under_attack_gives_the_reports_and_models_of_a_simulation(
    request, cluster_factory, tmp_path, ledger_type, defence, attack, attackers
):
    tables = {"defence": {"name": defence}, "attack": {"name": attack, "clients": attackers, "start_round": 2}}
    job = models.make_job_settings(clients=10, privacy=SECRET_SHARED, **tables)
    cluster = cluster_factory(request.getfixturevalue(f"{ledger_type}_network"), job)
    cluster.start_services()
    cluster.propose_job()
    simulated = fedloom.simulate(job, tmp_path / "simulated", workers=1).rounds
    plain = fedloom.simulate(job | {"privacy": {"merge": True}}, tmp_path / "plain", workers=1).rounds

    for round_result, plaintext_result in zip(simulated, plain, strict=True):
        rejected = {
            str(client_index): reason
            for client_index, reason in read_report(cluster, round_result.round).rejected.items()
        }
        assert rejected == round_result.rejected == plaintext_result.rejected
        assert (
            cluster.wait_for_final_round(round_result.round).result.model_digest
            == round_result.model_sha256
            == plaintext_result.model_sha256
        )
    assert simulated[1].rejected


def test_a_model_with_buffers_runs_secret_shared_and_its_audit_states_what_it_cannot_prove(embedded_network, tmp_path):
    job = models.make_job_settings("normalised", privacy=SECRET_SHARED)
    result = fedloom.run(job, tmp_path / "out", network=embedded_network.directory)

    assert result.model_sha256 == fedloom.simulate(job, tmp_path / "simulated", workers=1).model_sha256
    audit = verify(bundle := tmp_path / "out" / "audit")
    assert (audit.failure, audit.recomputed) == (None, 2)
    assert any("from what the three organisations revealed" in sentence for sentence in audit.proved)
    assert not any("from the members' updates" in sentence for sentence in audit.proved)
    assert any("could have biased the filter" in sentence for sentence in audit.unproved)
    smallest = min((bundle / get_update_path(1, "x")).parent.iterdir(), key=lambda path: path.stat().st_size)
    smallest.unlink()
    assert "grams" in verify(bundle).failure


def test_no_organisation_stores_anything_that_depends_on_anothers_update(fabric_network, cluster_factory, tmp_path):
    cluster = cluster_factory(
        fabric_network, models.make_job_settings(rounds=1, privacy=SECRET_SHARED, defence={"name": "none"})
    )
    cluster.start_services()
    cluster.propose_job()
    round_record, experiment = cluster.wait_for_final_round(1, attestation_count=3), cluster.experiment
    grouping = TensorGrouping(experiment.torch_model.layout, experiment.initial_weights)
    client = TrainingClient(experiment.job, experiment.torch_model, None)
    with devices.limit_threads(1):
        rows = [
            grouping.flatten_update(client.train_round(1, client_index, experiment.initial_weights, samples, None))
            for client_index, samples in enumerate(experiment.clients)
        ]
    job_keys = [
        keys.derive_job_key(cluster.connect_contract(name, "aggregator").client.profile.key, cluster.job_name)
        for name in cluster.client_indices
    ]
    assert run_audit(cluster, tmp_path / "audit").passed

    for submission, row in zip(round_record.submissions, rows, strict=True):
        content = (cluster.get_job_directory("Org1") / get_updates_namespace(1) / submission.digest).read_bytes()
        file = decode_shared_update(
            grouping, experiment.initial_weights, content, make_label(cluster.job_name, 1, submission.client_index), 1
        )
        seeds = file.decrypt_shares(0, job_keys[0]).seeds
        partly_unmasked = file.masked_values + sum(
            keys.KeyStream(seed).read_elements(grouping.size) for seed in seeds.values()
        )
        for byte in partly_unmasked.view(np.uint8).reshape(-1, 8).T:
            assert stats.chi2_contingency(stats.contingency.crosstab(byte >> 6, row > 0).count).pvalue > 1e-9
        third = keys.KeyStream(file.decrypt_shares(1, job_keys[1]).seeds[0]).read_elements(grouping.size)
        assert np.array_equal((partly_unmasked + third).view(np.int64), row), "these are the real updates"

    excerpts = [row[np.argmax(np.abs(row[:1000])) :][:8] for row in rows]
    patterns = [excerpt.astype(dtype).tobytes() for excerpt in excerpts for dtype in ("<i2", "<i8")]
    directories = [cluster.directory / "Org1", cluster.get_job_directory("Org1"), tmp_path / "audit"]
    for path in (path for directory in directories for path in directory.rglob("*") if path.is_file()):
        assert not any(pattern in path.read_bytes() for pattern in patterns), path


def test_an_unreadable_share_and_an_overflowing_value_each_exclude_only_their_update(
    network, cluster_factory, tmp_path
):
    cluster = cluster_factory(
        network, models.make_job_settings(rounds=1, privacy=SECRET_SHARED, defence={"name": "none"}, clients=10)
    )
    cluster.start_services()
    cluster.start_services("Org2", AGGREGATOR, fault_injection.refuse_shares_of_client_2)
    cluster.start_services("Org3", NODES, fault_injection.submit_overflowing_values)
    cluster.propose_job()

    report = read_report(cluster, 1)

    assert report.rejected == {
        2: UNREADABLE_SHARE_REASON,
        7: TOO_LARGE_REASON,
        8: TOO_LARGE_REASON,
        9: TOO_LARGE_REASON,
    }
    assert report.accepted == (0, 1, 3, 4, 5, 6)
    assert run_audit(cluster, tmp_path / "audit").passed


def test_unreadable_shares_do_not_count_as_consecutive_rejections():
    tracker = RejectionTracker()
    for round_number in range(1, 9):
        tracker.record_round(round_number, [], {"0": UNREADABLE_SHARE_REASON, "1": TOO_LARGE_REASON})
    assert list(tracker.flagged) == ["1"]


def test_a_falsified_sum_stops_the_job_and_is_never_attested(embedded_network, cluster_factory):
    cluster = cluster_factory(embedded_network, models.make_job_settings(privacy=SECRET_SHARED))
    cluster.start_services()
    cluster.start_services("Org2", AGGREGATOR, fault_injection.falsify_sum)
    cluster.propose_job()

    with pytest.raises(ChildProcessError, match="Org1 and Org2 differ on the sum"):
        cluster.wait_for_final_round(1)
    assert not cluster.ledger.get_round(1).attestations


def test_a_job_waits_for_a_stopped_organisation_and_then_continues_secret_shared(network, cluster_factory, tmp_path):
    job = models.make_job_settings(privacy=SECRET_SHARED, federation={"deadline": 120})
    cluster = cluster_factory(network, job)
    cluster.start_services(None, None, fault_injection.shorten_stall_warning_delay)
    cluster.start_services("Org3", AGGREGATOR, fault_injection.hang_before_grams)
    cluster.propose_job()
    cluster.wait_until(
        lambda: cluster.ledger.get_status().job.round_number and len(cluster.ledger.get_reveals(1)["grams"]) == 2
    )
    cluster.kill_services("Org3", AGGREGATOR)
    shutil.rmtree(cluster.get_job_directory("Org3") / get_updates_namespace(1))

    cluster.wait_until(lambda: "waiting for Org3 to open the grams" in cluster.read_log("Org1", AGGREGATOR))
    assert "waiting for Org3 to open the grams" in describe_blocked_step(cluster.ledger, cluster.ledger.get_status())
    round_record = cluster.ledger.get_round(1)
    assert not (round_record.attestations or round_record.freeze_votes or cluster.ledger.get_reveals(1)["sum"])

    cluster.start_services("Org3", AGGREGATOR)
    assert (
        cluster.wait_for_final_round(2).result.model_digest
        == fedloom.simulate(job, tmp_path / "simulated", workers=1).model_sha256
    )
    for submission in cluster.wait_for_final_round(2).submissions:
        tensors = weights.from_bytes(
            (cluster.get_job_directory("Org1") / get_updates_namespace(2) / submission.digest).read_bytes()
        )
        assert all(name.startswith("<") for name in tensors)
