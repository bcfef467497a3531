"""A node's certificate, from its request to its revocation, on both ledgers."""

import secrets
from contextlib import ExitStack, closing
from functools import partial

import pytest
from typer.testing import CliRunner

from fedloom.common.errors import JobError, UserError
from fedloom.ledger.channel_config import (
    compute_config_update,
    read_organisations,
    replace_revocation_list,
    sign_update,
)
from fedloom.ledger.client import Client
from fedloom.ledger.errors import LedgerError
from fedloom.ledger.membership import Membership
from fedloom.ledger.peers import get_proxy_url
from fedloom.ledger.profile import CHANNELS, MAIN_CHANNEL, Profile
from fedloom.ledger.store import server
from fedloom.ledger.store.blob_store import MODELS, BlobStore
from fedloom.ledger.store.client import StoreClient, StoreError
from fedloom.network import diagnostics, enrolment, node_certificates, ports, running
from fedloom.network.admin_client import AdminClient
from fedloom.network.pki import CertificateAuthority
from fedloom_cli.certificates import app
from tests.network.helpers import connect_client, wait_until


class AllowAllPolicy:
    def authorise_write(self, caller, key):
        return 100


@pytest.fixture
def node_name():
    return f"ward-{secrets.token_hex(4)}"


def run_cert_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def get_error_message(action):
    try:
        action()
    except (LedgerError, StoreError) as error:
        return str(error)
    return None


def test_ledger_and_store_accept_a_node_until_it_is_revoked(network, node_name, tmp_path):
    organisation_directory, node_directory, grant_file = (
        network.get_organisation_directory("Org2"),
        tmp_path / "node",
        tmp_path / "grant.json",
    )
    request_output = run_cert_command("request", node_directory, node_name)
    assert request_output.split()[-1] in run_cert_command(
        "issue",
        organisation_directory.path,
        node_directory / f"{node_name}.request.pem",
        "--out",
        grant_file,
        "--days",
        2,
    )
    run_cert_command("accept", node_directory, grant_file)
    original = Profile.load(node_directory)
    assert any("renew" in result.text for result in diagnostics.run_diagnostics(node_directory)[0] if not result.ok)
    run_cert_command("renew", organisation_directory.path, node_name, "--out", grant_file)
    run_cert_command("accept", node_directory, grant_file)
    renewed = Profile.load(node_directory)
    assert (renewed.key, renewed.certificate != original.certificate) == (original.key, True)
    assert all(original.key not in path.read_bytes() for path in organisation_directory.path.rglob("*.pem"))

    with ExitStack() as stack:
        address = f"{ports.HOST}:{stack.enter_context(ports.reserve_block())[0]}"
        aggregator = stack.enter_context(connect_client(network, "Org2", "aggregator"))
        membership = stack.enter_context(Membership(aggregator))
        stack.enter_context(
            server.serve_store(address, aggregator.profile, BlobStore(tmp_path), AllowAllPolicy(), membership)
        )

        def build_calls(profile):
            client = stack.enter_context(Client(profile))
            store = stack.enter_context(closing(StoreClient(profile, "Org2", address)))
            return [
                lambda: store.put_blob("job", MODELS, b"1"),
                *(partial(client.height, channel) for channel in CHANNELS),
            ]

        revoked_calls, other_calls = (
            build_calls(original) + build_calls(renewed),
            build_calls(Profile.load(network.identity("Org2", "node", "node"))),
        )
        assert not any(map(get_error_message, revoked_calls + other_calls))
        run_cert_command("revoke", organisation_directory.path, node_name)
        assert "has revoked the certificate" in wait_until(lambda: get_error_message(revoked_calls[0]))
        assert all(map(get_error_message, revoked_calls))
        assert not any(map(get_error_message, other_calls))
    assert f"{node_name:<24} revoked" in run_cert_command("list", organisation_directory.path)
    assert any("revoked" in result.text for result in diagnostics.run_diagnostics(node_directory)[0] if not result.ok)


def test_only_an_organisations_own_admin_changes_its_revocation_list(network):
    revocation_list = CertificateAuthority.from_directory(network.directory / "Org1/ca").build_revocation_list([1])
    with (
        AdminClient(network.get_organisation_directory("Org3")) as admin,
        connect_client(network, "Org1", "node") as node,
    ):
        config = admin.get_channel_config(MAIN_CHANNEL)
        update = compute_config_update(MAIN_CHANNEL, config, replace_revocation_list(config, "Org1", revocation_list))
        for signer in (admin.signer, node.peers.signer):
            with pytest.raises(LedgerError, match="rejected the call"):
                admin.update_channel_config(MAIN_CHANNEL, config, update, [sign_update(update, signer)])
        assert 1 not in read_organisations(admin.get_channel_config(MAIN_CHANNEL))["Org1"].revoked_serial_numbers


def test_revocation_is_retried_after_an_outage_and_survives_a_restart_and_an_old_backup(tmp_path):
    with running(tmp_path, embedded=True) as network:
        organisation_directory, revoked_profile = (
            network.get_organisation_directory("Org1"),
            Profile.load(network.identity("Org1", "node", "lost")),
        )
        network.identity("Org1", "node", "other")
    backup = (registry_file := organisation_directory.path / "nodes/register.json").read_bytes()
    with pytest.raises(JobError, match="not on the ledger yet"):
        node_certificates.revoke_certificate(organisation_directory, "lost")
    with running(tmp_path, embedded=True):
        node_certificates.revoke_certificate(organisation_directory, "lost")
    registry_file.write_bytes(backup)
    with running(tmp_path, embedded=True), Client(revoked_profile) as client:
        assert "access denied" in get_error_message(lambda: client.height(MAIN_CHANNEL))
        node_certificates.revoke_certificate(organisation_directory, "other")
        assert "access denied" in get_error_message(lambda: client.height(MAIN_CHANNEL))


def test_node_name_is_unique_and_revoked_keys_stay_revoked(embedded_network, node_name, tmp_path):
    organisation_directory = embedded_network.get_organisation_directory("Org3")
    first_request, second_request = (
        enrolment.create_request(tmp_path / subdirectory, node_name) for subdirectory in "ab"
    )
    grant = node_certificates.issue_certificate(
        organisation_directory, "Dear admin,\r\n" + first_request.replace("\n", "\r\n")
    )
    for action, message in [
        (lambda: node_certificates.issue_certificate(organisation_directory, second_request), "already has a node"),
        (
            lambda: node_certificates.issue_certificate(
                organisation_directory, first_request[: len(first_request) // 2 + 40]
            ),
            "not a node's certificate request",
        ),
        (
            lambda: node_certificates.issue_certificate(organisation_directory, grant.certificate),
            "not a node's certificate request",
        ),
        (
            lambda: node_certificates.renew_certificate(organisation_directory, node_name, days=0),
            "cannot be valid for 0 days",
        ),
        (lambda: node_certificates.revoke_certificate(organisation_directory, "nobody"), "has no node 'nobody'"),
        (lambda: enrolment.accept_grant(tmp_path / "b", grant), "for other keys"),
    ]:
        with pytest.raises(UserError, match=message):
            action()
    node_certificates.revoke_certificate(organisation_directory, node_name)
    with pytest.raises(UserError, match="is revoked"):
        node_certificates.renew_certificate(organisation_directory, node_name)
    with pytest.raises(UserError, match="keys that were revoked"):
        node_certificates.issue_certificate(organisation_directory, first_request)
    enrolment.accept_grant(tmp_path / "b", node_certificates.issue_certificate(organisation_directory, second_request))
    with Client(Profile.load(tmp_path / "b")) as client:
        assert client.height(MAIN_CHANNEL)


@pytest.mark.parametrize(
    ("role", "host", "proxied"),
    [
        ("node", "host.example", True),
        ("node", "a.inside.example", False),
        ("node", "127.0.0.1", False),
        ("node", "localhost", False),
        ("aggregator", "host.example", False),
    ],
)
def test_only_a_nodes_connections_to_another_machine_use_the_proxy(monkeypatch, role, host, proxied):
    monkeypatch.setenv("https_proxy", "proxy.example:3128")
    monkeypatch.setenv("no_proxy", "inside.example")
    assert get_proxy_url(role, f"{host}:7050") == ("http://proxy.example:3128" if proxied else None)
