"""One round in which the test acts as the nodes: which updates are refused, and who may read which blob when."""

import hashlib

import numpy as np
import pytest

from fedloom.ledger.errors import Refused
from fedloom.ledger.store.blob_store import MODELS, BlobKey
from fedloom.ledger.store.client import StoreError
from fedloom.tensors import weights
from scripts.drills import tiny_job
from scripts.drills.cluster import AGGREGATOR
from tests.services.manual_node import (
    ROUND_1_NAMESPACE,
    assert_read_denied,
    connect_node,
    encode_update,
    start_without_org3,
    submit_update,
)

MAX_BYTES = 1 << 20


@pytest.mark.parametrize("rules_version", [1, 2])
def test_invalid_updates_are_refused_with_a_reason_and_only_version_1_aggregates_the_valid_one(
    rules_version, network, cluster_factory
):
    cluster = cluster_factory(network, tiny_job.build_job(rounds=1) | {"defence": {"name": "none"}})
    cluster.job_spec._rules_version = rules_version
    cluster.start_services(None, AGGREGATOR)
    cluster.propose_job()
    parameter_name = cluster.experiment.torch_model.layout.parameters[0]

    with pytest.raises(Refused, match="zero samples"):
        submit_update(cluster, 0, encode_update(cluster, 0), sample_count=0)
    submit_update(cluster, 0, encode_update(cluster, 0, delta=0.5))
    submit_update(cluster, 1, encode_update(cluster, 0, delta=0.5))
    submit_update(cluster, 2, encode_update(cluster, 2, delta=np.nan))
    wrong_tensors = weights.from_bytes(encode_update(cluster, 3)) | {parameter_name: np.zeros(3, np.int16)}
    submit_update(cluster, 3, weights.to_bytes(wrong_tensors))
    submit_update(cluster, 4, (1 << 60).to_bytes(8, "little") + b"{}")
    oversized_content = bytes(cluster.job_spec.max_file_bytes + 1)
    with pytest.raises(StoreError, match="longer than the job's limit"):
        connect_node(cluster, 5)[1].put_blob(cluster.job_name, ROUND_1_NAMESPACE, oversized_content)
    submit_update(cluster, 5, encode_update(cluster, 5, delta=np.inf))

    record = cluster.wait_for_final_round(1)
    assert record.permitted == [0]
    assert "made for another job, round or node" in record.refused[1]
    assert "NaN or infinity" in record.refused[2]
    assert f"tensor {parameter_name} is int16[3]" in record.refused[3]
    assert "not a safetensors file" in record.refused[4]
    assert "NaN or infinity" in record.refused[5]
    model_key = BlobKey(cluster.job_name, MODELS, record.result.model_digest)
    model = weights.from_bytes(cluster.call_with_retry(cluster.stores["Org1"].get_blob, model_key, MAX_BYTES))
    expected = cluster.experiment.initial_weights[parameter_name] + (0.5 if rules_version == 1 else 0)
    np.testing.assert_allclose(model[parameter_name], expected, atol=1e-4)


def test_update_leaves_its_organisation_only_after_submissions_close_and_only_for_members(network, cluster_factory):
    cluster = cluster_factory(network, tiny_job.build_job(rounds=1))
    start_without_org3(cluster)
    member, outsider = (cluster.connect_store("Org1", name, "aggregator") for name in ("Org2", "Org3"))
    own_node, other_node = connect_node(cluster, 1)[1], cluster.connect_store("Org1", "Org2", "node", "node-2")
    own_admin, other_admin = cluster.stores["Org1"], cluster.connect_store("Org1", "Org2", "admin")
    initial_model_key = BlobKey(cluster.job_name, MODELS, cluster.ledger.get_job().proposal.model_digest)

    update_key = submit_update(cluster, 0, content := encode_update(cluster, 0))
    for store in (member, outsider, own_node, other_node, own_admin, other_admin):
        assert_read_denied(store, update_key)
    for store in (member, other_node, other_admin):
        with pytest.raises(StoreError, match="may not use"):
            store.put_blob(cluster.job_name, ROUND_1_NAMESPACE, b"unauthorised")

    for client_index in (1, 2, 3):
        submit_update(cluster, client_index, encode_update(cluster, client_index))
    cluster.wait_for_final_round(1)
    assert member.get_blob(update_key, MAX_BYTES) == own_admin.get_blob(update_key, MAX_BYTES) == content
    assert member.get_blob(initial_model_key, MAX_BYTES) == own_node.get_blob(initial_model_key, MAX_BYTES)
    for store in (outsider, own_node, other_node, other_admin):
        assert_read_denied(store, update_key)
    for store in (outsider, other_node, other_admin):
        assert_read_denied(store, initial_model_key)


def test_model_larger_than_512_mb_streams_through_the_store(embedded_network, cluster_factory):
    byte_count = 520 << 20
    cluster = cluster_factory(embedded_network, tiny_job.build_job())
    cluster.job_spec = cluster.job_spec.model_copy(update={"model_bytes": byte_count, "start": "uploaded"})
    cluster.start_services("Org1", AGGREGATOR)
    cluster.propose_job("Org1")
    store = cluster.stores["Org1"]

    digest = store.put_blob(cluster.job_name, MODELS, bytes(range(256)) * (byte_count // 256))
    content = store.get_blob(BlobKey(cluster.job_name, MODELS, digest), cluster.job_spec.max_file_bytes)

    assert (len(content), hashlib.sha256(content).hexdigest()) == (byte_count, digest)
    assert cluster.list_processes("Org1", AGGREGATOR)[0].memory_full_info().uss < byte_count / 2
    (cluster.get_job_directory("Org1") / MODELS / digest).unlink()
