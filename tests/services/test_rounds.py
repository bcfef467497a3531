"""Rounds with real services, of which some are dishonest, missing or late."""

from dataclasses import replace
from unittest.mock import patch

import pytest

import fedloom
from fedloom.aggregation import RULES
from fedloom.ledger.store.blob_store import MODELS, BlobKey, get_updates_namespace
from fedloom.protocol.status_messages import describe_status
from fedloom_aggregator import job_handler, phase_timer
from scripts.drills import byzantine, tiny_job
from scripts.drills.cluster import AGGREGATOR, NODES

NEW_VERSION = max(RULES) + 1


def shorten_stall_timeout():
    patch.object(job_handler, "_STALL_SECONDS", 0.5).start()


def shorten_grace_period():
    patch.object(phase_timer, "GRACE_SECONDS", 1).start()


def register_new_rules_version():
    """Add a newer rules version, whose server optimiser never changes the model."""
    RULES[NEW_VERSION] = replace(RULES[1], step_parameters=lambda job, state, mean_changes: ({}, {}))


def simulate_model_digests(job, directory):
    return [record.model_sha256 for record in fedloom.simulate(job, directory / "simulated", workers=1).rounds]


def test_aggregator_that_attests_a_wrong_model_is_a_dissenter_and_adopts_the_quorums_model(
    network, cluster_factory, tmp_path
):
    cluster = cluster_factory(network, job := tiny_job.build_job(rounds=3))
    cluster.start_services()
    cluster.start_services("Org1", AGGREGATOR, byzantine.attest_wrong_model)
    cluster.propose_job()

    records = [cluster.wait_for_final_round(round_number, attestation_count=3) for round_number in (1, 2, 3)]

    assert [record.result.model_digest for record in records] == simulate_model_digests(job, tmp_path)
    assert all((record.dissenters, record.agreed) == (["Org1"], ["Org2", "Org3"]) for record in records)
    cluster.wait_until((cluster.get_job_directory("Org1") / MODELS / records[-1].result.model_digest).exists)
    cluster.wait_until(lambda: "the quorum agreed on another result" in cluster.read_log("Org1", AGGREGATOR))


def test_job_finishes_without_one_aggregator_which_catches_up_afterwards(network, cluster_factory, tmp_path):
    job = tiny_job.build_job(rounds=3, min_updates=2)
    job["data"]["clients"] = 2  # Org3 has no client, so its absence changes no model.
    cluster = cluster_factory(network, job)
    cluster.start_services()
    cluster.propose_job()
    cluster.kill_services("Org3")

    records = [cluster.wait_for_final_round(round_number) for round_number in (1, 2, 3)]
    assert [record.result.model_digest for record in records] == simulate_model_digests(job, tmp_path)
    assert records[-1].agreed == ["Org1", "Org2"]

    cluster.start_services("Org3")
    cluster.wait_until(lambda: cluster.open_blob_store("Org3").get_checkpoint(cluster.job_name) == 4)
    for round_number in (1, 2, 3):
        record = cluster.wait_for_final_round(round_number, attestation_count=3)
        assert not record.dissenters
        update_directory = cluster.get_job_directory("Org3") / get_updates_namespace(round_number)
        stored_digests = {path.name for path in update_directory.iterdir()}
        assert stored_digests == {submission.digest for submission in record.submissions}


def test_losing_an_aggregator_costs_one_grace_period_and_not_the_deadline(network, cluster_factory):
    cluster = cluster_factory(network, tiny_job.build_job(deadline=3600))
    cluster.start_services(None, None, shorten_grace_period)
    cluster.propose_job()
    cluster.wait_for_final_round(1)
    cluster.kill_services("Org3", AGGREGATOR)

    first_round = cluster.ledger.get_status().job.round_number
    records = [cluster.wait_for_final_round(round_number) for round_number in range(first_round, first_round + 5)]

    # The kill can fall between the uploads of Org3's two nodes, which then miss consecutive rounds.
    missing_clients = [set(record.awaited) - set(record.submitted) for record in records]
    assert sorted(client_index for missing in missing_clients for client_index in missing) == [4, 5]
    assert [bool(record.closed_by) for record in records] == [bool(missing) for missing in missing_clients]
    assert records[-1].awaited == records[-1].permitted == [0, 1, 2, 3]
    cluster.cancel_job()


def test_missing_clients_are_awaited_once_and_a_job_below_min_updates_reports_it_and_resumes(network, cluster_factory):
    cluster = cluster_factory(network, tiny_job.build_job(deadline=1))
    cluster.start_services(None, AGGREGATOR, shorten_stall_timeout)
    cluster.start_services("Org1", NODES)
    cluster.propose_job()

    cluster.wait_until(lambda: len(cluster.ledger.get_round(1).submitted) == 2)
    expected_message = "Round 1 is waiting for clients 2, 3, 4, 5. It cannot go on with 2 updates: it needs 3."
    assert describe_status(cluster.ledger.get_status()) == expected_message
    cluster.wait_until(lambda: expected_message in cluster.read_log("Org1", AGGREGATOR))

    cluster.start_services("Org2", NODES)
    first_round = cluster.wait_for_final_round(1)
    assert first_round.closed_by
    assert first_round.awaited == [0, 1, 2, 3, 4, 5]
    assert not {4, 5} & {*cluster.wait_for_final_round(2).awaited, *cluster.wait_for_final_round(3).awaited}

    cluster.start_services("Org3", NODES)
    ledger = cluster.ledger
    cluster.wait_until(lambda: {4, 5} & set(ledger.get_round(ledger.get_status().job.round_number - 1).awaited))
    cluster.cancel_job()


def test_expired_updates_are_deleted_from_every_store_with_a_receipt_and_not_refetched(network, cluster_factory):
    cluster = cluster_factory(network, tiny_job.build_job(rounds=4, keep_rounds=2))
    cluster.start_services()
    cluster.propose_job()
    blob_stores = [cluster.open_blob_store(organisation) for organisation in cluster.admins]
    cluster.wait_until(lambda: all(blob_store.get_checkpoint(cluster.job_name) == 5 for blob_store in blob_stores))
    cluster.wait_until(lambda: [len(record.discarded) for record in cluster.ledger.list_rounds(1)] == [3, 3, 0, 0])

    for organisation in cluster.admins:
        update_directories = cluster.get_job_directory(organisation).glob("round-*")
        assert sorted(path.name for path in update_directories) == ["round-3", "round-4"]
    first_model_key = BlobKey(cluster.job_name, MODELS, cluster.wait_for_final_round(1).result.model_digest)
    assert cluster.stores["Org1"].get_blob(first_model_key, 1 << 20)


@pytest.mark.parametrize("rules_version", [1, NEW_VERSION])
def test_aggregators_run_the_rules_version_that_the_job_names(
    rules_version, embedded_network, cluster_factory, tmp_path
):
    cluster = cluster_factory(embedded_network, job := tiny_job.build_job(rounds=1))
    cluster.job_spec._rules_version = rules_version
    cluster.start_services(None, None, register_new_rules_version)
    cluster.propose_job()

    record = cluster.wait_for_final_round(1)

    expected_digests = {1: simulate_model_digests(job, tmp_path)[0], NEW_VERSION: record.previous_model_digest}
    assert expected_digests[1] != expected_digests[NEW_VERSION]
    assert record.result.model_digest == expected_digests[rules_version]
