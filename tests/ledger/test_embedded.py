"""What only the embedded ledger has: its process, its database, and its emulation of independent peers.

Each test runs a ledger of its own, with the shared network's keys and chaincode.
"""

import json
import secrets
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import grpc
import pytest
from fabric_protos.peer.chaincode_pb2 import ChaincodeID, ChaincodeInput
from fabric_protos.peer.chaincode_shim_pb2 import ChaincodeMessage, GetStateByRange, PutState
from fabric_protos.peer.chaincode_shim_pb2_grpc import add_ChaincodeServicer_to_server
from fabric_protos.peer.proposal_response_pb2 import Response

from fedloom.embedded.admission import MAX_TRANSACTION_BYTES
from fedloom.ledger.client import Client
from fedloom.ledger.errors import Disagreement, LedgerError, Unavailable
from fedloom.ledger.profile import MAIN_CHANNEL, POOL_CHANNEL, Profile
from tests.ledger.calls import (
    endorse_proposal,
    offer_chunks,
    propose_job,
    query_contract,
    read_chunk,
    retry_on_error,
    start_job,
)


class EmbeddedLedger:
    def __init__(self, network, directory, stack):
        self.network, self.directory, self.stack = network, directory, stack
        self.database = directory / "ledger.sqlite"
        self.config = json.loads((network.directory / "ledger/config.json").read_bytes())
        self.config["database"] = str(self.database)
        with ExitStack() as sockets:
            for organisation in self.config["organisations"]:
                port = sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
                organisation["address"] = f"127.0.0.1:{port}"

    def spawn_process(self):
        path = self.directory / "config.json"
        path.write_text(json.dumps(self.config))
        command = [sys.executable, "-m", "fedloom.embedded", path]
        process = subprocess.Popen(command, cwd=self.network.directory / "ledger", stderr=subprocess.PIPE, text=True)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def start_server(self):
        self.process, client = self.spawn_process(), self.open_client()
        retry_on_error(lambda: client.height(MAIN_CHANNEL))

    def kill_server(self):
        self.process.kill()
        self.process.wait()

    def get_startup_error(self):
        process = self.spawn_process()
        message = process.stderr.read()
        assert process.wait() == 2
        assert "Traceback" not in message
        return message

    def open_client(self, organisation="Org1", role="admin", fallback=False):
        profile = Profile.load(self.network.identity(organisation, role, role))
        peers = tuple(entry["address"] for entry in self.config["organisations"] if entry["name"] == organisation)
        connection = profile.connection.model_copy(update={"peers": peers + profile.connection.peers * fallback})
        return self.stack.enter_context(Client(replace(profile, connection=connection)))


@pytest.fixture
def ledger(embedded_network, tmp_path):
    with ExitStack() as stack:
        yield EmbeddedLedger(embedded_network, tmp_path, stack)


class FaultyChaincode:
    """Chaincode that makes requests that the contract never makes. It runs one transaction at a time."""

    def Connect(self, messages, context):
        yield ChaincodeMessage(type="REGISTER", payload=ChaincodeID(name="fedloom").SerializeToString())
        for start in (message for message in messages if message.type == ChaincodeMessage.TRANSACTION):
            message_type, request = {
                b"Vary": ("PUT_STATE", PutState(key="key", value=secrets.token_bytes(8))),
                b"Bloat": ("PUT_STATE", PutState(key="key", value=bytes(MAX_TRANSACTION_BYTES))),
                b"Scan": ("GET_STATE_BY_RANGE", GetStateByRange()),
            }[ChaincodeInput.FromString(start.payload).args[0]]
            context_fields = {"txid": start.txid, "channel_id": start.channel_id}
            yield ChaincodeMessage(type=message_type, payload=request.SerializeToString(), **context_fields)
            reply = next(messages)
            response = Response(status=200 if reply.type == reply.RESPONSE else 500, message=reply.payload)
            yield ChaincodeMessage(type="COMPLETED", payload=response.SerializeToString(), **context_fields)


def test_commits_and_endorsed_private_data_survive_a_kill(ledger):
    ledger.start_server()
    job_name, node = start_job(ledger.open_client), ledger.open_client(role="node")
    offer_chunks(node, job_name, [b"samples"])
    arguments = json.dumps({"job": job_name, "index": 0})
    give_transaction = node.propose(POOL_CHANNEL, "Give", arguments, transient={"chunk": b"samples"}).endorse()
    last = endorse_proposal(ledger.open_client())
    commit, block = last.commit(), node.block(MAIN_CHANNEL, node.height(MAIN_CHANNEL) - 1)
    ledger.kill_server()
    ledger.start_server()
    give_transaction.commit()
    assert read_chunk(ledger.open_client(role="aggregator"), job_name, 0) == b"samples"
    assert (last.commit(), node.block(MAIN_CHANNEL, commit.block_number)) == (commit, block)
    assert query_contract(node, "Job", job=job_name)["phase"] == "running"
    assert ledger.database.stat().st_mode & 0o077 == 0
    ledger.process.terminate()
    assert (ledger.process.stderr.read(), ledger.process.wait()) == ("", 0)


def test_a_peer_that_lacks_the_callers_last_commit_is_not_queried(ledger):
    ledger.start_server()
    client = ledger.open_client(fallback=True)  # The shared ledger acts as a second peer that never catches up.
    job_name, _ = propose_job(client)
    ledger.kill_server()
    with pytest.raises(Unavailable):
        client.evaluate(MAIN_CHANNEL, "Job", json.dumps({"job": job_name}), timeout=0.3)


def test_faulty_chaincode_commits_nothing(ledger):
    tls_directory = ledger.network.directory / ledger.network.get_servers("chaincode")[0].path
    key_pair = ((tls_directory / "tls-key.pem").read_bytes(), (tls_directory / "tls-cert.pem").read_bytes())
    server = grpc.server(ThreadPoolExecutor(1))
    add_ChaincodeServicer_to_server(FaultyChaincode(), server)
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([key_pair]))
    server.start()
    ledger.stack.callback(server.stop, None)
    ledger.config["chaincode"]["address"] = f"127.0.0.1:{port}"
    ledger.start_server()
    client = ledger.open_client()
    with pytest.raises(Disagreement):
        client.propose(MAIN_CHANNEL, "Vary").endorse()
    with pytest.raises(LedgerError, match="larger than"):
        client.submit(MAIN_CHANNEL, "Bloat")
    with pytest.raises(LedgerError, match="must be paged"):
        client.submit(MAIN_CHANNEL, "Scan")
    assert client.height(MAIN_CHANNEL) == 1


def test_it_listens_on_loopback_only(ledger):
    ledger.config["organisations"][0]["address"] = "0.0.0.0:7051"
    assert "loopback only" in ledger.get_startup_error()


def test_a_second_ledger_gets_neither_the_file_nor_the_ports_of_the_first(ledger):
    ledger.start_server()
    assert "Stop whatever else uses it" in ledger.get_startup_error()
    ledger.config["database"] += "2"
    assert "Cannot listen" in ledger.get_startup_error()
    propose_job(ledger.open_client())


def test_a_file_with_other_roots_or_another_format_is_refused(ledger):
    ledger.start_server()
    ledger.kill_server()
    first, second, _ = ledger.config["organisations"]
    first["signing_root"] = second["signing_root"]
    assert "other organisations or root certificates" in ledger.get_startup_error()
    with closing(sqlite3.connect(ledger.database)) as database:
        database.execute("PRAGMA user_version = 2")
    assert "format 2" in ledger.get_startup_error()
    ledger.database.write_text("Not a database, and too precious to overwrite.")
    assert "cannot be opened" in ledger.get_startup_error()
    assert ledger.database.read_text().startswith("Not a database")
