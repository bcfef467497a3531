"""The events for which a service does not wake, and the stores for which it does not wait."""

import math
import time

import pytest

from fedloom.ledger.store.blob_store import MODELS, BlobKey
from fedloom.ledger.store.client import StoreError
from fedloom.service.event_filter import EventFilter
from fedloom_aggregator.blob_fetcher import BlobFetcher
from scripts.drills import tiny_job
from scripts.drills.cluster import AGGREGATOR
from tests.services.manual_node import encode_update, submit_update

MAX_BYTES = 1 << 20


def is_woken(status, *events):
    """Return whether `events`, each a name and a round number, wake a thread that waits at `status`."""
    event_filter = EventFilter()
    for event in events:
        event_filter.record_event(*event)
    return event_filter.wait_for_progress(0, status)


def test_service_wakes_once_enough_events_can_end_the_phase_and_an_unreachable_store_gets_no_second_grace_period(
    embedded_network, cluster_factory
):
    cluster = cluster_factory(embedded_network, tiny_job.build_job())
    cluster.start_services(None, AGGREGATOR)
    cluster.propose_job()
    submit_update(cluster, 0, encode_update(cluster, 0))
    status = cluster.ledger.get_status()

    for event_name, required_count in (("Submit", 5), ("Permit", 2), ("Attest", 2), ("Close", 1), ("Cancel", 1)):
        assert is_woken(status, *[(event_name, 1)] * required_count)
        assert not is_woken(status, *[(event_name, 1)] * (required_count - 1))
    assert not is_woken(status, *[("Attest", 0)] * 3)
    assert is_woken(status, ("Cancel", 0))
    assert is_woken(status, ("Submit", 2))
    assert is_woken(None, ("Submit", 1))

    model_key = BlobKey(cluster.job_name, MODELS, status.job.proposal.model_digest)
    remote_stores = {name: cluster.connect_store(name, "Org1", "aggregator") for name in cluster.admins}
    blob_fetcher = BlobFetcher(cluster.open_blob_store("Org1"), remote_stores)
    cluster.kill_services("Org1")
    cluster.kill_services("Org3")
    blob_fetcher.blob_store.clear_namespace(cluster.job_name, MODELS)
    blob_fetcher.unreachable |= {"Org2", "Org3"}
    with pytest.raises(StoreError, match="does not answer"):
        blob_fetcher.fetch_bytes(model_key, MAX_BYTES, ["Org3"], retry_until=math.inf)
    assert blob_fetcher.fetch_bytes(model_key, MAX_BYTES, ["Org3", "Org2"], retry_until=math.inf)
    assert blob_fetcher.unreachable == {"Org3"}

    # A holder that fails until `retry_until` becomes unreachable. One failed attempt without it does not.
    with pytest.raises(StoreError):
        blob_fetcher.fetch_bytes(missing_key := BlobKey(cluster.job_name, MODELS, "0" * 64), MAX_BYTES, ["Org2"])
    assert blob_fetcher.unreachable == {"Org3"}
    with pytest.raises(StoreError):
        blob_fetcher.fetch_bytes(missing_key, MAX_BYTES, ["Org2"], retry_until=(retry_until := time.monotonic() + 0.2))
    assert time.monotonic() > retry_until
    assert blob_fetcher.unreachable == {"Org2", "Org3"}
    cluster.cancel_job()
