"""The shared pool on a ledger: validation of contributions, confidentiality and the purge."""

import os
import tomllib
from functools import partial

import numpy as np
import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from fedloom.common.reasons import decode_reason
from fedloom.data.pool import encryption, proof_of_work
from fedloom.data.pool.contributions import Contribution, merge_contributions, select_contribution
from fedloom.experiments.hosting.result_reader import describe_pool
from fedloom.experiments.hosting.service_configs import format_node_name
from fedloom.ledger.errors import Refused
from fedloom.ledger.profile import MAIN_CHANNEL, POOL_CHANNEL
from fedloom.ledger.store.blob_store import KEYS, POOL, BlobKey
from fedloom.tensors.weights import MalformedError, compute_digest
from fedloom_aggregator.phase_timer import PhaseTimer
from scripts.drills import byzantine, tiny_job
from scripts.drills.cluster import NODES
from tests.services.manual_node import assert_read_denied, connect_node, start_without_org3

DIFFICULTY = 6
MAX_BYTES = 1 << 20


def time_out_when_file_exists(flag_path):
    """Let the test trigger an aggregator's timeout, so that a slow machine makes no honest node late."""
    byzantine.wrap_attribute(
        PhaseTimer, "check_timeout", lambda check_timeout, *arguments: flag_path.exists() or check_timeout(*arguments)
    )


def offer_contribution(cluster, client_index, contribution, *, sample_count=None, send_chunks=True, corrupt=list):
    """Offer `contribution` as a node. `corrupt` maps the encrypted chunks to those that are offered."""
    (contract, store), key = connect_node(cluster, client_index), os.urandom(encryption.KEY_BYTES)
    job_name = cluster.job_name
    chunks = corrupt(encryption.encrypt_chunks(contribution.to_bytes(), key, job_name, client_index))
    contract.offer_contribution(
        nonce=proof_of_work.find_nonce(job_name, contract.organisation, format_node_name(client_index), DIFFICULTY),
        sample_count=sample_count or len(contribution),
        chunks=chunks,
        key_digest=store.put_blob(job_name, KEYS, key),
    )
    for chunk_index, chunk in enumerate(chunks if send_chunks else ()):
        contract.give_chunk(chunk_index, chunk)


def remove_max_alpha(cluster, node_name):
    for service in cluster.list_services("Org1", NODES):
        config = tomllib.loads(service.config.read_text())
        for entry in config["nodes"]:
            if entry["identity"].endswith(node_name):
                del entry["max_alpha"]
        service.config.write_text(tomli_w.dumps(config))


def read_all_blocks(cluster):
    if cluster.network.kind == "fabric":
        directories = (cluster.network.directory / orderer.path for orderer in cluster.network.get_servers("orderer"))
        return b"".join(path.read_bytes() for directory in directories for path in directory.rglob("blockfile_*"))
    client = cluster.ledger.client
    return b"".join(
        client.block(channel, block_number).SerializeToString()
        for channel in (MAIN_CHANNEL, POOL_CHANNEL)
        for block_number in range(client.height(channel))
    )


def test_pool_takes_only_valid_consented_contributions_stays_out_of_blocks_and_is_purged(
    network, cluster_factory, tmp_path
):
    job = tiny_job.build_job(min_updates=10) | {"pool": {"alpha": 0.1, "labels": True, "difficulty": DIFFICULTY}}
    job["data"]["clients"] = 21  # Org1's real nodes are clients 0 to 6. The test acts as Org2's, 7 to 13.
    cluster = cluster_factory(network, job)
    experiment = cluster.experiment
    remove_max_alpha(cluster, "node-6")
    cluster.start_services("Org1", NODES)
    start_without_org3(cluster, partial(time_out_when_file_exists, tmp_path / "timeout"))

    valid = select_contribution(experiment.clients[7], experiment.job.pool)
    offer_contribution(cluster, 7, Contribution(valid.inputs[..., :4], valid.labels))
    offer_contribution(cluster, 8, Contribution(valid.inputs, valid.labels + 10))
    offer_contribution(cluster, 9, Contribution(np.full(valid.inputs.shape, np.nan, np.float32), valid.labels))
    offer_contribution(cluster, 10, valid, sample_count=1)
    offer_contribution(cluster, 11, valid, corrupt=lambda chunks: [chunk[::-1] for chunk in chunks])
    offer_contribution(cluster, 12, valid, send_chunks=False)
    with pytest.raises(Refused, match="a chunk's bytes"):
        offer_contribution(cluster, 13, valid, corrupt=lambda chunks: [bytes(1_000_000)])
    cluster.wait_until(
        lambda: sum(offer.complete or bool(offer.refusal) for offer in cluster.ledger.get_pool().offers) == 12
    )
    cluster.ledger.client.get_head(POOL_CHANNEL)
    assert sum(offer.complete for offer in cluster.admins["Org2"].get_pool().offers) == 11
    (tmp_path / "timeout").touch()

    pool_key = BlobKey(cluster.job_name, POOL, cluster.wait_for_final_round(0).result.pool_digest)
    pool = cluster.wait_until(lambda: record if (record := cluster.ledger.get_pool()).sealed else None)
    contributions = [select_contribution(samples, experiment.job.pool) for samples in experiment.clients[:6]]
    expected_pool = merge_contributions(contributions, experiment.schema, experiment.job.pool)
    assert connect_node(cluster, 7)[1].get_blob(pool_key, MAX_BYTES) == expected_pool.to_bytes()
    withheld = describe_pool(pool, pool_key.digest, 14).withheld
    assert withheld.keys() == {str(client_index) for client_index in range(6, 14)}
    assert "this node gives at most 0" in withheld["6"]
    assert withheld["7"].startswith("samples are")
    assert "a label is outside" in withheld["8"]
    assert withheld["9"].startswith(("samples are float32", "a sample holds NaN"))
    assert "not the 1 that it offered" in withheld["10"]
    assert "does not open" in withheld["11"]
    for ballot in pool.ballots.values():
        assert {index: decode_reason(code) for index, code in ballot.refused.items()} == {
            index: withheld[str(index)] for index in range(7, 12)
        }
    assert withheld["12"] == withheld["13"] == "it did not deliver in time"

    encryption_key_blob = BlobKey(cluster.job_name, KEYS, pool.offers[0].key_digest)
    member_store = cluster.connect_store("Org1", "Org2", "aggregator")
    outsider_store = cluster.connect_store("Org1", "Org3", "aggregator")
    assert len(member_store.get_blob(encryption_key_blob, MAX_BYTES)) == encryption.KEY_BYTES
    for store in (outsider_store, cluster.stores["Org1"], connect_node(cluster, 1)[1]):
        assert_read_denied(store, encryption_key_blob)
    with pytest.raises(Refused, match="forbidden"):
        cluster.connect_contract("Org3", "aggregator").get_chunk(0, 0)

    member_contract = cluster.connect_contract("Org2", "aggregator")
    chunk, blocks = member_contract.get_chunk(0, 0), read_all_blocks(cluster)
    assert compute_digest(chunk).encode() in blocks
    assert chunk[:32] not in blocks
    samples = [sample for contribution in contributions for sample in contribution.inputs]
    assert not any(sample.tobytes() in blocks + chunk for sample in samples)

    cluster.cancel_job()
    cluster.wait_until(lambda: not member_contract.get_pool().unpurged)
    with pytest.raises(Refused, match="missing"):
        member_contract.get_chunk(0, 0)
    directories = [cluster.get_job_directory(name) / namespace for name in cluster.admins for namespace in (KEYS, POOL)]
    cluster.wait_until(lambda: not any(directory.exists() for directory in directories))
    assert_read_denied(member_store, pool_key)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(1, 2_000_000), st.integers(0, 999))
def test_chunks_are_under_a_megabyte_and_decrypt_only_in_sequence_for_their_job_and_client(byte_count, client_index):
    content = np.random.default_rng(byte_count).bytes(byte_count)
    key = encryption.derive_key(b"secret", "job", content)
    chunks = encryption.encrypt_chunks(content, key, "job", client_index)

    assert max(map(len, chunks)) < 1_000_000
    assert encryption.decrypt_chunks(chunks, key, "job", client_index) == content
    for wrong_arguments in (
        (chunks, key, "job", client_index + 1),
        (chunks, key, "other", client_index),
        (chunks[:1] + chunks, key, "job", client_index),
    ):
        with pytest.raises(MalformedError):
            encryption.decrypt_chunks(*wrong_arguments)
