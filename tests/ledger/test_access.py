"""Callers that the ledger must not serve, and ledgers that the client cannot reach."""

from dataclasses import replace

import grpc
import pytest
from fabric_protos.gateway.gateway_pb2 import EvaluateRequest
from fabric_protos.gateway.gateway_pb2_grpc import GatewayStub

from fedloom.common.errors import UserError
from fedloom.ledger.errors import AccessDenied, LedgerError, Refused, Unavailable
from fedloom.ledger.peers import CHANNEL_OPTIONS
from fedloom.ledger.profile import MAIN_CHANNEL
from tests.ledger.calls import build_proposal, endorse_proposal, generate_job_name, propose_job, query_contract


@pytest.fixture(params=["another's key", "another organisation's certificate", "a certificate of the TLS root"])
def unauthorised_client(request, clients):
    own_profile, foreign_profile = clients.open_client().profile, clients.open_client("Org2").profile
    certificate, key = {
        "another's key": (own_profile.certificate, foreign_profile.key),
        "another organisation's certificate": (foreign_profile.certificate, foreign_profile.key),
        "a certificate of the TLS root": (own_profile.tls_certificate, own_profile.tls_key),
    }[request.param]
    return clients.open_client(certificate=certificate, key=key)


def test_a_client_with_invalid_credentials_can_neither_read_nor_write(unauthorised_client):
    for action in (
        lambda: query_contract(unauthorised_client, "Jobs", bookmark="", limit=1),
        lambda: propose_job(unauthorised_client),
        lambda: unauthorised_client.block(MAIN_CHANNEL, 0),
        lambda: next(unauthorised_client.events(MAIN_CHANNEL, 0)),
    ):
        with pytest.raises(AccessDenied, match="rejected the call"):
            action()


def test_an_envelope_with_a_forged_signature_is_not_ordered(admin):
    job_name = generate_job_name()
    transaction = endorse_proposal(admin, job_name)
    transaction.envelope.signature = endorse_proposal(admin).envelope.signature
    with pytest.raises(LedgerError, match="rejected the call"):
        transaction.commit()
    with pytest.raises(Refused, match="missing"):
        query_contract(admin, "Job", job=job_name)


def test_a_caller_without_a_tls_certificate_gets_no_connection(admin):
    connection = admin.profile.connection
    credentials = grpc.ssl_channel_credentials(connection.tls_roots["Org1"].encode())
    with (
        grpc.secure_channel(connection.peers[0], credentials, CHANNEL_OPTIONS) as channel,
        pytest.raises(grpc.RpcError) as error,
    ):
        GatewayStub(channel).Evaluate(EvaluateRequest(), timeout=10)
    assert error.value.code() == grpc.StatusCode.UNAVAILABLE


def test_another_organisations_peer_is_not_trusted_and_grpc_prints_nothing(clients, capfd):
    client = clients.open_client(peers=clients.open_client("Org2").profile.connection.peers)
    with pytest.raises(Unavailable):
        client.height(MAIN_CHANNEL)
    assert capfd.readouterr().err == ""


def test_a_dead_network_is_unavailable_without_waiting_for_the_deadline(clients, dead_address):
    client = clients.open_client(peers=(dead_address,))
    for call in (client.evaluate, client.submit):
        with pytest.raises(Unavailable, match=dead_address):
            call(MAIN_CHANNEL, "Jobs", "{}", timeout=3600)
    with pytest.raises(Unavailable):
        client.events(MAIN_CHANNEL)


def test_an_unknown_channel_is_unavailable(admin):
    with pytest.raises(Unavailable):
        admin.evaluate("elsewhere", "Jobs", "{}")


def test_a_client_fails_over_from_a_dead_peer(admin, clients, dead_address):
    client = clients.open_client(peers=(dead_address, *admin.profile.connection.peers))
    job_name, _ = propose_job(client)
    assert query_contract(client, "Job", job=job_name)["phase"] == "proposed"
    with pytest.raises(Refused, match="missing"):
        query_contract(client, "Job", job="nowhere")
    with pytest.raises(Refused, match="repeated"):
        client.submit(MAIN_CHANNEL, "Propose", build_proposal(job_name))


def test_a_proxy_in_the_environment_is_not_used(clients, dead_address, monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://{dead_address}")
    for name in ("no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    assert clients.open_client().height(MAIN_CHANNEL) > 0


def test_a_closed_client_raises_an_error(admin):
    admin.close()
    with pytest.raises(LedgerError, match="closed"):
        propose_job(admin)


def test_an_invalid_key_is_a_user_error(admin):
    with pytest.raises(UserError, match="P-256"):
        type(admin)(replace(admin.profile, key=b"not a key"))
