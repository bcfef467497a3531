"""The subscription's start, checkpoint, retries and end."""

from queue import SimpleQueue

import pytest

from fedloom.ledger.client import Commit, Watermark
from fedloom.ledger.contract import Contract, list_jobs
from fedloom.ledger.errors import LedgerError, Unavailable
from fedloom.ledger.profile import CHANNELS, MAIN_CHANNEL, POOL_CHANNEL
from fedloom.ledger.subscription import JobEvent, Subscription
from tests.ledger.calls import offer_chunks, propose_job, start_job

TIMEOUT_SECONDS = 30


def take_items(queue, count):
    return [queue.get(timeout=TIMEOUT_SECONDS) for _ in range(count)]


def test_events_of_both_channels_arrive_in_order(admin, clients):
    events = SimpleQueue()
    with Subscription(admin, CHANNELS, events.put):
        job_name = start_job(clients.open_client)
        offer_chunks(clients.open_client(role="node"), job_name, [b"chunk"])
        received = take_items(events, 6)
    assert {(event.job_name, event.round_number) for event in received} == {(job_name, 0)}
    names = {channel: [event.name for event in received if event.commit.channel == channel] for channel in CHANNELS}
    assert names == {MAIN_CHANNEL: ["Propose", "Approve", "Approve", "Approve", "Start"], POOL_CHANNEL: ["Offer"]}


def test_a_commit_during_on_subscribed_is_delivered_afterwards(admin):
    calls = SimpleQueue()
    with Subscription(admin, [MAIN_CHANNEL], calls.put, on_subscribed=lambda: calls.put(propose_job(admin))):
        (job_name, commit), event = take_items(calls, 2)
    assert event == JobEvent("Propose", job_name, 0, Commit(MAIN_CHANNEL, commit.block_number, commit.transaction_id))


def test_it_starts_during_an_outage_and_resumes_at_its_checkpoint_after_another(admin, clients, relay):
    client = clients.open_client(peers=(relay.address,), watermark=Watermark())
    phases, listings = SimpleQueue(), []

    def query_job(event):
        phases.put((event.job_name, Contract(client, event.job_name).get_job().phase))

    relay.cut_connections()
    subscription = Subscription(client, CHANNELS, query_job, on_subscribed=lambda: listings.append(list_jobs(client)))
    subscription.start_delivery()
    with pytest.raises(Unavailable):
        subscription.wait_until_subscribed(0.2)
    assert not subscription.is_subscribed
    relay.allow_connections()
    subscription.wait_until_subscribed(TIMEOUT_SECONDS)
    first, _ = propose_job(admin)
    assert take_items(phases, 1) == [(first, "proposed")]

    relay.cut_connections()
    missed = [propose_job(admin)[0] for _ in range(3)]
    relay.allow_connections()
    assert take_items(phases, 3) == [(job_name, "proposed") for job_name in missed]
    assert (len(listings), phases.empty()) == (1, True)


def test_a_callback_that_raises_is_reported_and_retried_with_the_same_event(admin):
    job_names, errors = SimpleQueue(), []

    def fail_twice(event):
        job_names.put(event.job_name)
        if len(errors) < 2:
            raise OSError("disk full")

    with Subscription(admin, [MAIN_CHANNEL], fail_twice, on_error=errors.append):
        first, second = (propose_job(admin)[0] for _ in range(2))
        assert take_items(job_names, 4) == [first, first, first, second]
    assert [str(error) for error in errors] == ["disk full"] * 2


def test_a_rejected_identity_fails_the_start(clients):
    client = clients.open_client(key=clients.open_client("Org2").profile.key)
    with pytest.raises(LedgerError, match="rejected the call"), Subscription(client, CHANNELS, print):
        pass


def test_no_event_is_delivered_after_closing(admin):
    closed_events, open_events = SimpleQueue(), SimpleQueue()
    with Subscription(admin, [MAIN_CHANNEL], open_events.put):
        with Subscription(admin, [MAIN_CHANNEL], closed_events.put):
            pass
        propose_job(admin)
        take_items(open_events, 1)
    assert closed_events.empty()
