"""Reads after writes on a Fabric peer that really lags: its blocks arrive through relays that can hold them back."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from fedloom.common.retry import poll_until
from fedloom.ledger.client import Commit, Watermark
from fedloom.ledger.contract import Contract, list_jobs
from fedloom.ledger.errors import Refused, Unavailable
from fedloom.ledger.profile import MAIN_CHANNEL
from fedloom.network.health import require_chaincode
from fedloom.network.processes import list_processes
from tests.ledger.calls import (
    ORGANISATIONS,
    ClientFactory,
    cancel_job,
    invoke_contract,
    offer_chunks,
    propose_job,
    query_contract,
    retry_on_error,
    start_job,
)
from tests.ledger.relay import Relay


class LaggingPeer:
    """Org1's first peer, restarted with a relay in front of every orderer."""

    def __init__(self, network, stack):
        self._network, self._server = network, network.get_servers("peer", "Org1")[0]
        self.address, self.sibling_address = network.get_peer_addresses("Org1")
        self._relays, overrides = [], []
        for orderer in network.get_servers("orderer"):
            self._relays.append(relay := stack.enter_context(Relay(orderer.address)))
            tls_root = network.directory / orderer.path / "msp/tlscacerts/cert.pem"
            overrides.append({"from": orderer.address, "to": relay.address, "caCertsFile": str(tls_root)})
        self._config_path = network.directory / self._server.path / "core.yaml"
        config = self._config_path.read_text()
        stack.callback(self._restart_peer, config)
        self._restart_peer(
            config.replace("deliveryclient: {", f"deliveryclient: {{addressOverrides: {json.dumps(overrides)}, ")
        )

    @contextmanager
    def hold_blocks(self):
        with ExitStack() as stack:
            for relay in self._relays:
                stack.enter_context(relay.hold_traffic())
            yield

    def _restart_peer(self, config):
        self._config_path.write_text(config)
        os.kill(old_pid := self._get_pid(), signal.SIGKILL)
        assert poll_until(lambda: self._get_pid() not in (old_pid, None), interval_seconds=0.05, timeout_seconds=30)
        with ExitStack() as stack:
            clients = ClientFactory(self._network, stack)
            for address in (self.address, self.sibling_address):
                client = clients.open_client(peers=(address,))
                retry_on_error(partial(require_chaincode, client, ORGANISATIONS))
                retry_on_error(partial(propose_job, client))

    def _get_pid(self):
        return {process.name: process.pid for process in list_processes(self._network.directory)}[self._server.path]


@pytest.fixture(scope="module")
def network(fabric_network):
    return fabric_network


@pytest.fixture(scope="module")
def peer(fabric_network):
    with ExitStack() as stack:
        yield LaggingPeer(fabric_network, stack)


@pytest.fixture
def writer(clients, peer):
    """Org2's admin. The lagging peer has every block so far."""
    client = clients.open_client("Org2")
    propose_job(client)
    clients.open_client(peers=(peer.address,)).height(MAIN_CHANNEL)
    return client


def get_phase(client, job_name, **options):
    return json.loads(client.evaluate(MAIN_CHANNEL, "Job", json.dumps({"job": job_name}), **options))["phase"]


@pytest.mark.parametrize("has_transaction_id", [True, False])
def test_a_query_and_an_endorsement_wait_for_the_given_commit(clients, writer, peer, has_transaction_id):
    client = clients.open_client(peers=(peer.address,), watermark=Watermark())
    with ThreadPoolExecutor(2) as executor:
        with peer.hold_blocks():
            job_name, commit = propose_job(writer)
            commit = commit if has_transaction_id else Commit(commit.channel, commit.block_number)
            assert client.height(MAIN_CHANNEL) <= commit.block_number
            with pytest.raises(Unavailable, match=f"has not reached block {commit.block_number} of channel training"):
                get_phase(client, job_name, after=commit, timeout=0.2)
            arguments = json.dumps({"job": job_name, "nodes": ["node"]})
            query = executor.submit(get_phase, client, job_name, after=commit)
            approval = executor.submit(client.submit, MAIN_CHANNEL, "Approve", arguments, after=commit)
            assert not wait([query, approval], timeout=0.3).done
        assert query.result() == "proposed"
        assert approval.result().block_number > commit.block_number


def test_a_client_that_is_given_a_commit_fails_over_from_a_lagging_peer(clients, writer, peer, monkeypatch):
    monkeypatch.setattr("fedloom.ledger.peers._STALL_CHECK_SECONDS", 3600)
    client = clients.open_client(watermark=Watermark())
    list_jobs(client)
    with peer.hold_blocks():
        job_name, commit = propose_job(writer)
        contract = Contract(client, job_name)
        with pytest.raises(Refused, match="missing"):
            contract.get_job()
        assert contract.read_after(commit).get_job().phase == "proposed"
        contract.approve_job(["node"])
        assert contract.get_job().approvals == {"Org1": ["node"]}


@pytest.mark.parametrize("source", ["own write", "event", "height"])
def test_a_client_never_reads_older_state_after_failing_over_to_a_lagging_peer(clients, writer, peer, source):
    with Relay(peer.sibling_address) as relay:
        client = clients.open_client(peers=(relay.address, peer.address), watermark=Watermark())
        with peer.hold_blocks():
            job_name, commit = propose_job(client if source == "own write" else writer)
            if source == "event":
                assert next(client.events(MAIN_CHANNEL, commit.block_number)).transaction_id == commit.transaction_id
            elif source == "height":
                poll_until(lambda: client.height(MAIN_CHANNEL) > commit.block_number, interval_seconds=0.02)
            relay.cut_connections()
            with pytest.raises(Unavailable, match="has not reached block"):
                get_phase(client, job_name, timeout=0.5)
        assert get_phase(client, job_name) == "proposed"


def test_a_refusal_stands_although_the_gateway_falls_back_to_a_lagging_peer(clients, writer, peer):
    job_name, _ = propose_job(writer)
    clients.open_client(peers=(peer.address,)).height(MAIN_CHANNEL)
    client = clients.open_client(peers=(peer.sibling_address, peer.address))
    with peer.hold_blocks():
        first = invoke_contract(client, "Approve", job=job_name, nodes=["node"])
        for name in ("Org2", "Org3"):
            for address in clients.network.get_peer_addresses(name):
                clients.open_client(name, peers=(address,)).height(MAIN_CHANNEL)
        with pytest.raises(Refused, match="repeated"):
            client.propose(MAIN_CHANNEL, "Approve", json.dumps({"job": job_name, "nodes": ["node"]})).endorse()
        assert Contract(client, job_name).approve_job(["node"]).block_number >= first.block_number


def test_a_pool_call_waits_for_the_main_channel(clients, writer, peer):
    job_name = start_job(clients.open_client)
    offer_chunks(clients.open_client(role="node"), job_name, [b"chunk"])
    contract = Contract(clients.open_client(peers=(peer.address,)), job_name)
    assert contract.get_pool().unpurged == [0]
    with ThreadPoolExecutor(1) as executor:
        with peer.hold_blocks():
            cancel_job(clients.open_client, job_name, ("Org2", "Org3"))
            query = executor.submit(contract.get_pool)
            assert not wait([query], timeout=0.3).done
        query.result()
    contract.purge_contribution(0)
    assert contract.get_pool().unpurged == []


def test_the_head_of_all_peers_covers_a_write_that_the_active_peer_lacks(clients, writer, peer):
    client = clients.open_client(watermark=Watermark())
    with peer.hold_blocks():
        job_name, commit = propose_job(clients.open_client(peers=(peer.sibling_address,)))
        assert client.get_head(MAIN_CHANNEL).block_number < commit.block_number
        assert client.get_head(MAIN_CHANNEL, all_peers=True).block_number >= commit.block_number
        assert get_phase(client, job_name) == "proposed"


def test_a_client_that_only_polls_fails_over_from_a_stalled_peer(clients, writer, peer, monkeypatch):
    monkeypatch.setattr("fedloom.ledger.peers._STALL_CHECK_SECONDS", 0.2)
    client = clients.open_client(watermark=Watermark())
    with peer.hold_blocks():
        job_name, _ = propose_job(writer)
        assert retry_on_error(partial(query_contract, client, "Job", job=job_name), Refused)["phase"] == "proposed"
        assert client.height(MAIN_CHANNEL) == writer.height(MAIN_CHANNEL)
