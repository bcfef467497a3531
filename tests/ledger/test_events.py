import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from fedloom.ledger.client import Watermark
from fedloom.ledger.errors import InvalidCommit
from fedloom.ledger.profile import MAIN_CHANNEL
from tests.ledger.calls import endorse_proposal, generate_job_name, propose_job, query_contract


def test_events_begin_at_the_call_and_not_at_the_first_read(admin):
    propose_job(admin)
    with admin.events(MAIN_CHANNEL) as events:
        job_name, commit = propose_job(admin)
        event = next(events)
    assert (event.block, event.transaction_id, event.name) == (commit.block_number, commit.transaction_id, "Propose")
    assert json.loads(event.payload) == {"job": job_name, "round": 0}


def test_events_replay_from_a_block_and_leave_out_invalid_transactions(admin):
    job_name = generate_job_name()
    valid, conflicting = endorse_proposal(admin, job_name), endorse_proposal(admin, job_name)
    first = valid.commit()
    with pytest.raises(InvalidCommit):
        conflicting.commit()
    _, last = propose_job(admin)
    transaction_ids = [event.transaction_id for event in islice(admin.events(MAIN_CHANNEL, first.block_number), 2)]
    assert transaction_ids == [first.transaction_id, last.transaction_id]


def test_a_query_sees_the_event_before_it(admin, clients):
    _, commit = propose_job(admin)
    subscriber = clients.open_client("Org3", "node", watermark=Watermark())
    with subscriber.events(MAIN_CHANNEL, commit.block_number + 1) as events, ThreadPoolExecutor(2) as executor:
        executor.map(propose_job, [admin] * 10)
        for event in islice(events, 10):
            assert query_contract(subscriber, "Job", job=json.loads(event.payload)["job"])["phase"] == "proposed"


@pytest.mark.parametrize("closed_object", ["stream", "client"])
def test_closing_from_another_thread_ends_the_iteration(admin, closed_object):
    events = admin.events(MAIN_CHANNEL)
    propose_job(admin)
    next(events)
    with ThreadPoolExecutor(1) as executor:
        remaining_events = executor.submit(list, events)
        query_contract(admin, "Jobs", bookmark="", limit=1)
        (events if closed_object == "stream" else admin).close()
        assert remaining_events.result() == []


def test_three_hundred_open_streams_do_not_starve_other_calls(admin):
    _, first = propose_job(admin)
    streams = [admin.events(MAIN_CHANNEL, first.block_number) for _ in range(300)]
    assert {next(stream).transaction_id for stream in streams} == {first.transaction_id}
    _, second = propose_job(admin)
    assert {next(stream).transaction_id for stream in streams} == {second.transaction_id}
