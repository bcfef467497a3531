"""Who can read an organisation's evaluation counts, and what a dishonest member's metrics files can do."""

import json
import tomllib
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import tomli_w

from fedloom import load_job
from fedloom.audit import export, verify
from fedloom.experiments.setup import set_up_experiment
from fedloom.ledger.store.blob_store import EXACT_METRICS, METRICS, BlobKey
from fedloom.ledger.store.client import StoreError
from fedloom.ledger.store.exact_counts import read_exact_counts
from fedloom.metrics.counts import SCORE_NAMES
from fedloom.metrics.metrics_file import MAX_METRICS_FILE_BYTES, MetricsFile, encode_digest
from fedloom.service.config import AggregatorConfig, load_config
from fedloom.tensors import weights
from fedloom.training.dp.account_file import create_account
from fedloom_aggregator.held_out_evaluator import HeldOutEvaluator
from scripts.drills import tiny_job
from scripts.drills.cluster import AGGREGATOR, NODES, create_cluster
from tests.gateway.harness import GatewayServer, read_json, write_config
from tests.services.manual_node import assert_read_denied, encode_update, submit_update
from tests.trust import patients


@pytest.fixture(autouse=True)
def repository_working_directory(monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)


def build_age_reading_job(directory):
    """Return a job with about 30 held-out patients in each organisation, whose starting model's margin is the age."""
    job = patients.build_job({"age": {"range": [0, 100]}}, rounds=1, defence={"name": "none"})
    job["data"] |= {
        "path": str(patients.write_table(directory / "ward.csv", patients.generate_rows(300))),
        "clients": 2,
    }
    job["data"]["test_samples"] = 60
    model = {name: np.zeros_like(tensor) for name, tensor in set_up_experiment(load_job(job)).initial_weights.items()}
    model["fc.weight"][1, 0] = 1
    (directory / "start.safetensors").write_bytes(weights.to_bytes(model))
    job["model"]["start"] = str(directory / "start.safetensors")
    return job


def run_manual_round(cluster, client_count):
    """Start the job with only its aggregators, and submit updates that leave the model unchanged."""
    cluster.start_services(None, AGGREGATOR)
    cluster.propose_job(*cluster.client_indices)
    for client_index in range(client_count):
        submit_update(cluster, client_index, encode_update(cluster, client_index, delta=0))


def wait_for_metrics(cluster, round_number, organisations):
    return cluster.wait_until(
        lambda: (record := cluster.wait_for_final_round(round_number)).metrics.keys() >= set(organisations) and record
    )


def start_gateway(cluster, organisation, stack):
    address = load_config(AggregatorConfig, cluster.list_services(organisation, AGGREGATOR)[0].config).listen
    directory = cluster.directory / "gateways" / organisation
    return GatewayServer(write_config(cluster.network, organisation, directory, store=address), stack)


def wait_for_round_detail(cluster, server, round_number, is_expected=bool):
    def poll_round():
        response = server.viewer.get(f"jobs/{cluster.job_name}/rounds/{round_number}")
        return response.is_success and is_expected(response.json()) and response.json()

    return cluster.wait_until(poll_round)


def test_a_model_that_gives_each_age_a_score_bin_reveals_no_patient(network, tmp_path):
    with (
        create_cluster(network, build_age_reading_job(tmp_path), tmp_path / "cluster") as cluster,
        ExitStack() as stack,
    ):
        del cluster.client_indices["Org3"]
        run_manual_round(cluster, 2)
        wait_for_metrics(cluster, 1, ["Org1", "Org2"])

        record = cluster.connect_contract("Org3", "node", "reader").get_round(1)
        assert [list(posted.values()) for posted in record.metrics.values()] == [[[]], [[]]]
        exact_counts = read_exact_counts(cluster.stores["Org1"], cluster.job_name, record, "Org1")
        assert sum(exact_counts[name].count(1) for name in SCORE_NAMES) > 10

        key, member = (
            BlobKey(cluster.job_name, METRICS, record.metrics_digests["Org1"]),
            cluster.connect_store("Org1", "Org2", "aggregator"),
        )
        released = MetricsFile.from_bytes(member.get_blob(key, MAX_METRICS_FILE_BYTES), cluster.job_name, 1, "Org1")
        assert released.counts["overall"][1] == 30
        assert all(count % 10 == 0 for values in released.counts.values() for count in values)
        assert_read_denied(member, BlobKey(cluster.job_name, EXACT_METRICS, released.exact_sha256))
        for identity in (
            ("Org3", "aggregator"),
            ("Org3", "admin"),
            ("Org3", "node", "reader"),
            ("Org1", "node", "node-0"),
        ):
            assert_read_denied(cluster.connect_store("Org1", *identity), key)
        outsider_view = wait_for_round_detail(cluster, start_gateway(cluster, "Org3", stack), 1)
        assert (outsider_view["metrics"], outsider_view["metric_notes"]) == (
            {},
            ["Only the job's members receive its metrics."],
        )


def publish_dishonest_metrics(evaluator, round_record, model):
    """Publish false counts in round 1, then a malformed, an oversized, a missing and a copied file."""
    contract, round_number = evaluator._contract, round_record.round_number
    counts = {"correct": [10**9] * 10, "total": [10**9] * 10}
    fields = {"job": contract.job_name, "round": round_number, "organisation": "Org3", "counts": counts}
    contents = {
        1: MetricsFile(**fields).to_bytes(),
        2: b'{"counts": {"total": [NaN]}}',
        3: MetricsFile(**fields, salt="0" * MAX_METRICS_FILE_BYTES).to_bytes(),
        5: MetricsFile(**fields | {"organisation": "Org2"}).to_bytes(),
    }
    store_blob = partial(evaluator._blob_fetcher.blob_store.add_blob, contract.job_name, METRICS)
    digest = store_blob(contents[round_number]) if round_number in contents else f"{round_number:064x}"
    contract.post_metrics(round_number, round_record.agreed[:2], counts=encode_digest(digest))


def patch_dishonest_metrics():
    HeldOutEvaluator.publish_metrics = publish_dishonest_metrics


def test_a_dishonest_members_metrics_move_no_headline_and_stall_nothing(network, tmp_path):
    job = tiny_job.build_job(rounds=5)
    job["data"] |= {"clients": 3, "test_samples": 300}
    with create_cluster(network, job, tmp_path) as cluster, ExitStack() as stack:
        cluster.start_services()
        cluster.start_services("Org3", AGGREGATOR, patch_dishonest_metrics)
        cluster.propose_job()
        records = [wait_for_metrics(cluster, round_number, cluster.admins) for round_number in range(1, 6)]
        keys = [BlobKey(cluster.job_name, METRICS, record.metrics_digests["Org2"]) for record in records]
        cluster.wait_until(lambda: all(map(cluster.open_blob_store("Org1").has_blob, keys)))
        cluster.kill_services("Org2")

        server = start_gateway(cluster, "Org1", stack)
        first = wait_for_round_detail(cluster, server, 1, lambda detail: len(detail["metrics_by_organisation"]) == 3)
        *honest_accuracies, false_accuracy = (each["accuracy"] for each in first["metrics_by_organisation"].values())
        assert first["metrics"]["accuracy"] < max(honest_accuracies) + 0.05 < false_accuracy == 1
        assert (first["adjusted_metrics"], first["unconfirmed_metrics"]) == (["accuracy"], [])
        for round_number in range(2, 6):
            detail = wait_for_round_detail(cluster, server, round_number)
            assert list(detail["metrics_by_organisation"]) == ["Org1", "Org2"]
            assert detail["unconfirmed_metrics"] == ["accuracy"]
            assert detail["metric_notes"][0].startswith("No figures from Org3: the metrics file")

        own_metrics_path = f"jobs/{cluster.job_name}/rounds/1/own-metrics"
        exact_accuracy = read_json(server.admin.get(own_metrics_path))["metrics"]["accuracy"]
        assert 0 < abs(exact_accuracy - honest_accuracies[0]) < 0.07
        assert server.viewer.get(own_metrics_path).status_code == 403

        export(cluster.ledger, tmp_path / "audit", list(map(cluster.open_blob_store, cluster.admins)))
        assert verify(tmp_path / "audit").passed
        assert not [
            path for path in (tmp_path / "audit").rglob("*") if path.is_file() and b'"salt"' in path.read_bytes()
        ]


def configure_evaluation(cluster, organisation, **keys):
    (service,) = cluster.list_services(organisation, AGGREGATOR)
    config = tomllib.loads(service.config.read_text())
    (sources,) = config["datasets"].values()
    sources |= keys
    service.config.write_text(tomli_w.dumps(config))


def test_a_nodes_own_budget_stops_its_aggregators_metrics_and_votes_in_a_job_without_a_budget(network, tmp_path):
    pytest.importorskip("opacus")
    job = tiny_job.build_job(min_accuracy=0.001) | {"rounds": 1}
    # The network's stores keep other tests' declarations, so this dataset needs a name of its own.
    job["data"] |= {"name": "ward-under-a-budget", "clients": 3, "test_samples": 300}
    with create_cluster(network, job, tmp_path) as cluster:
        create_account(account_path := tmp_path / "account.json")
        (service,) = cluster.list_services("Org1", NODES)
        config = tomllib.loads(service.config.read_text())
        config["nodes"][0]["budget"] = {"epsilon": 50, "account": str(account_path), "declared_sample_count": 64}
        service.config.write_text(tomli_w.dumps(config))
        for organisation in ("Org1", "Org2"):
            configure_evaluation(cluster, organisation, public=False)
        cluster.start_services()
        cluster.wait_until((store := cluster.connect_store("Org2", "Org3", "aggregator")).is_reachable)
        with pytest.raises(StoreError, match="only Org2's nodes"):
            store.declare_budget(job["data"]["name"])
        cluster.propose_job()
        for name in cluster.admins:
            cluster.wait_until(lambda name=name: cluster.open_blob_store(name).get_checkpoint(cluster.job_name) == 2)

        record = wait_for_metrics(cluster, 1, ["Org2", "Org3"])
        assert sorted(record.metrics) == ["Org2", "Org3"]
        assert all(ballot.tested == (name != "Org1") for name, ballot in record.ballots.items())
        assert cluster.read_log("Org1", AGGREGATOR).count("a node of this organisation has a privacy budget") == 1


def test_private_or_tiny_held_out_data_releases_no_metrics_and_no_vote(network, tmp_path):
    pytest.importorskip("opacus")
    job = tiny_job.build_job(min_accuracy=0.001) | {
        "rounds": 2,
        "target_accuracy": 0.001,
        "privacy": {"budget": {"epsilon": 8}},
    }
    job["data"] |= {"clients": 3, "test_samples": 300}
    with create_cluster(network, job, tmp_path) as cluster, ExitStack() as stack:
        (tiny_path := tmp_path / "tiny.safetensors").write_bytes(cluster.experiment.test[np.arange(9)].to_bytes())
        configure_evaluation(cluster, "Org1", public=False)
        configure_evaluation(cluster, "Org2", held_out={"path": str(tiny_path)}, target={"path": str(tiny_path)})
        run_manual_round(cluster, 3)
        for name in cluster.admins:  # The checkpoint follows an aggregator's last step of a round.
            cluster.wait_until(lambda name=name: cluster.open_blob_store(name).get_checkpoint(cluster.job_name) == 2)

        record = wait_for_metrics(cluster, 1, ["Org3"])
        assert list(record.metrics) == ["Org3"]
        assert all(ballot.tested == (name == "Org3") for name, ballot in record.ballots.items())
        attestations = json.loads(cluster.ledger.evaluate_raw("Round", {"round": 1}))["attestations"]
        assert [name for name, attestation in attestations.items() if attestation["reached"]] == ["Org3"]
        assert cluster.read_log("Org1", AGGREGATOR).count('add `public = true` under [datasets."digits"]') == 1
        assert "`held_out` is ignored, because it has 9 samples" in cluster.read_log("Org2", AGGREGATOR)
        detail = wait_for_round_detail(cluster, start_gateway(cluster, "Org1", stack), 1, lambda each: each["metrics"])
        assert detail["metric_notes"][0].startswith("No figures from Org1, Org2: the job has a privacy budget")

        key, reader = (
            BlobKey(cluster.job_name, METRICS, record.metrics_digests["Org3"]),
            cluster.connect_store("Org3", "Org2", "aggregator"),
        )
        assert reader.get_blob(key, MAX_METRICS_FILE_BYTES)
        cluster.admins["Org2"].leave_job("enough")
        cluster.wait_until(lambda: cluster.admins["Org3"].get_status().job.departed)
        assert_read_denied(reader, key)
