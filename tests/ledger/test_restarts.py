"""Processes of the shared network are killed here, and its supervisor starts them again."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import takewhile

import psutil
import pytest

from fedloom.common.retry import poll_until
from fedloom.ledger.errors import Unavailable
from fedloom.ledger.profile import MAIN_CHANNEL
from fedloom.network.processes import list_processes
from tests.ledger.calls import endorse_proposal, propose_job, query_contract, retry_on_error


def has_stopped(pid):
    with suppress(psutil.NoSuchProcess):  # A thread may exit before its status is read.
        return all(psutil.Process(thread.id).status() == "stopped" for thread in psutil.Process(pid).threads())
    return False


@pytest.fixture
def signal_sender(network, clients):
    """A function that signals one of Org1's servers. The network has recovered before the next test."""

    def send_signal(role, signal_number=signal.SIGKILL):
        name = "ledger" if (network.kind, role) == ("embedded", "peer") else network.get_servers(role, "Org1")[0].path
        (process,) = (process for process in list_processes(network.directory) if process.name == name)
        os.kill(process.pid, signal_number)
        if signal_number == signal.SIGSTOP:  # Each thread runs until the signal reaches it.
            assert poll_until(lambda: has_stopped(process.pid), interval_seconds=0.02, timeout_seconds=60)

    yield send_signal
    for address in network.get_peer_addresses("Org1"):
        client = clients.open_client(peers=(address,))
        retry_on_error(lambda client=client: propose_job(client))


def test_events_resume_with_no_gap_and_no_duplicate_when_their_peer_is_killed(admin, clients, signal_sender):
    writer = clients.open_client("Org2")
    job_name, first = propose_job(admin)
    pending, last = [endorse_proposal(writer) for _ in range(12)], endorse_proposal(admin)
    with admin.events(MAIN_CHANNEL, first.block_number) as events, ThreadPoolExecutor(1) as executor:
        received = [next(events)]
        remaining_events = executor.submit(
            list, takewhile(lambda event: event.transaction_id != last.transaction_id, events)
        )
        commits = [first, *(transaction.commit() for transaction in pending[:6])]
        signal_sender("peer")
        commits += [transaction.commit() for transaction in pending[6:]]
        last.commit()
        received += remaining_events.result()
    assert [(event.block, event.transaction_id) for event in received] == [
        (commit.block_number, commit.transaction_id) for commit in commits
    ]
    assert retry_on_error(lambda: query_contract(admin, "Job", job=job_name))["phase"] == "proposed"


def test_calls_and_events_fail_over_from_a_hung_peer(admin, network, signal_sender):
    events, transaction = admin.events(MAIN_CHANNEL), endorse_proposal(admin)
    propose_job(admin)
    next(events)
    signal_sender("peer", signal.SIGSTOP)
    try:
        with pytest.raises(Unavailable):
            admin.height(MAIN_CHANNEL, timeout=0.2)
        if network.kind == "embedded":  # It has no second peer.
            signal_sender("peer", signal.SIGCONT)
        assert transaction.commit().transaction_id in (event.transaction_id for event in events)
    finally:
        signal_sender("peer", signal.SIGCONT)


def test_the_ledger_reconnects_to_a_restarted_chaincode(admin, signal_sender):
    job_name, _ = propose_job(admin)
    signal_sender("chaincode")
    assert retry_on_error(lambda: query_contract(admin, "Job", job=job_name))["phase"] == "proposed"
