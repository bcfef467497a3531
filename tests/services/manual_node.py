"""Helpers with which a test acts as a node, against real aggregators."""

import numpy as np
import pytest

from fedloom.experiments.hosting.service_configs import format_node_name
from fedloom.ledger.profile import MAIN_CHANNEL
from fedloom.ledger.store.blob_store import BlobKey, get_updates_namespace
from fedloom.ledger.store.client import StoreError
from fedloom.tensors import update
from scripts.drills.cluster import AGGREGATOR

ROUND_1_NAMESPACE = get_updates_namespace(1)


def start_without_org3(cluster, *patches):
    """Start the job with Org1 and Org2. Org3 is invited and runs its aggregator, but never approves."""
    cluster.start_services(None, AGGREGATOR, *patches)
    cluster.propose_job("Org1", "Org2")
    for organisation in ("Org1", "Org2"):
        cluster.admins[organisation].vote_start()
    # Each store checks access at its own organisation's peer, in a process that does not share this watermark.
    cluster.wait_until(lambda: all(admin.get_status().job.members for admin in cluster.admins.values()))
    cluster.ledger.client.get_head(MAIN_CHANNEL)


def connect_node(cluster, client_index):
    """Return the contract and the organisation's store, under the identity of the node `client_index`."""
    organisation = next(name for name, indices in cluster.client_indices.items() if client_index in indices)
    identity = organisation, "node", format_node_name(client_index)
    return cluster.connect_contract(*identity), cluster.connect_store(organisation, *identity)


def encode_update(cluster, client_index, delta=0.01):
    """Return a round 1 update file that adds `delta` to every weight."""
    layout, initial_weights = cluster.experiment.torch_model.layout, cluster.experiment.initial_weights
    trained_weights = {name: tensor + np.float32(delta) for name, tensor in initial_weights.items()}
    label = update.make_label(cluster.job_name, 1, client_index)
    return update.encode_update(layout, update.make_update(layout, initial_weights, trained_weights, 1), label)


def submit_update(cluster, client_index, content, sample_count=10):
    """Wait for round 1 to open, upload and submit `content`, and return its key in the store."""
    contract, store = connect_node(cluster, client_index)
    quorum_certificate = cluster.wait_until(lambda: contract.get_round(1).quorum_certificate)
    digest = cluster.call_with_retry(store.put_blob, cluster.job_name, ROUND_1_NAMESPACE, content)
    contract.submit_update(1, quorum_certificate, update_digest=digest, sample_count=sample_count)
    return BlobKey(cluster.job_name, ROUND_1_NAMESPACE, digest)


def assert_read_denied(store, key):
    """Assert that the store's access control denies this client the blob."""
    with pytest.raises(StoreError, match="may not use"):
        store.get_blob(key, 1 << 20)
