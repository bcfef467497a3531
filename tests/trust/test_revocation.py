"""A node's revocation survives old backups and outages, and ends the streams and transfers that the node has open."""

import json
import queue
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from fabric_protos.gateway.gateway_pb2 import ChaincodeEventsRequest, SignedChaincodeEventsRequest
from typer.testing import CliRunner

from fedloom.common.errors import JobError, UserError
from fedloom.common.files import get_bundled_directory
from fedloom.ledger.channel_config import Organisation
from fedloom.ledger.client import Client
from fedloom.ledger.errors import LedgerError
from fedloom.ledger.membership import Membership
from fedloom.ledger.peers import Peer, open_channel
from fedloom.ledger.profile import CHAINCODE, CHANNELS, MAIN_CHANNEL, Profile
from fedloom.ledger.store.blob_store import MODELS, BlobKey, BlobStore
from fedloom.ledger.store.client import StoreClient, StoreError
from fedloom.ledger.store.server import serve_store
from fedloom.ledger.store.wire import CHUNK_BYTES, KEY_HEADER, SERVICE
from fedloom.network import Network, diagnostics, ports, processes, running, upgrade_network
from fedloom.network.peer_sessions import MIN_RESTART_INTERVAL_SECONDS, SessionState
from fedloom_cli.certificates import app
from tests.gateway.harness import GatewayServer, read_json, write_config
from tests.ledger.calls import propose_job
from tests.network.helpers import connect_client, wait_until

ORGANISATION = "Org2"


def run_cert_command(*arguments: object) -> str:
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


@dataclass
class Admin:
    """Runs `fedloom cert` for one organisation, with the nodes' directories under `work_directory`."""

    organisation_path: Path
    work_directory: Path

    def issue_certificate(self, name: str, key_directory: str = "") -> Profile:
        directory = self.work_directory / (key_directory or name)
        run_cert_command("request", directory, name)
        return self._accept_grant(directory, "issue", directory / f"{name}.request.pem")

    def renew_certificate(self, name: str) -> Profile:
        return self._accept_grant(self.work_directory / name, "renew", name)

    def revoke_certificate(self, name: str) -> str:
        return run_cert_command("revoke", self.organisation_path, name)

    def get_state(self, name: str) -> str:
        rows = map(str.split, run_cert_command("list", self.organisation_path).splitlines())
        return next(row[1] for row in rows if row[0] == name)

    def back_up_register(self) -> Path:
        return shutil.copytree(self.organisation_path / "nodes", self.work_directory / secrets.token_hex(4))

    def restore_register(self, backup: Path | None) -> None:
        """Replace the register with `backup`, or delete it."""
        shutil.rmtree(self.organisation_path / "nodes")
        if backup:
            shutil.copytree(backup, self.organisation_path / "nodes")

    def _accept_grant(self, directory: Path, command: str, subject: object) -> Profile:
        run_cert_command(command, self.organisation_path, subject, "--out", directory / "grant.json")
        run_cert_command("accept", directory, directory / "grant.json")
        return Profile.load(directory)


def create_admin(network: Network, directory: Path) -> Admin:
    return Admin(network.directory / ORGANISATION, directory)


def generate_node_name() -> str:
    return f"ward-{secrets.token_hex(4)}"


def count_accepting_channels(profile: Profile) -> int:
    def is_accepted(channel: str) -> bool:
        try:
            return client.height(channel) > 0
        except LedgerError as error:
            assert "access denied" in str(error)
            return False

    with Client(profile) as client:
        return sum(map(is_accepted, CHANNELS))


@contextmanager
def open_raw_event_stream(network: Network, profile: Profile, organisation: str, address: str) -> Iterator[Iterator]:
    """Open an event stream at any organisation's peer, without the checks and reconnections of Fedloom's client."""
    peer = Peer(profile, address, profile.connection.tls_roots[organisation].encode())
    with Client(profile) as client, connect_client(network) as proposer, closing(peer.channel):
        start_position = {"specified": {"number": propose_job(proposer)[1].block_number}}
        request = ChaincodeEventsRequest(
            channel_id=MAIN_CHANNEL,
            chaincode_id=CHAINCODE,
            identity=client.peers.signer.identity,
            start_position=start_position,
        ).SerializeToString()
        signed = SignedChaincodeEventsRequest(request=request, signature=client.peers.signer.sign_message(request))
        next(stream := peer.gateway.ChaincodeEvents(signed, timeout=120))
        yield stream


def test_an_old_register_neither_revives_nor_hides_a_node(network, tmp_path):
    admin, lost, later = create_admin(network, tmp_path), generate_node_name(), generate_node_name()
    lost_profiles = [admin.issue_certificate(lost)]
    backup = admin.back_up_register()
    lost_profiles.append(admin.renew_certificate(lost))
    later_profiles = [admin.issue_certificate(later), admin.renew_certificate(later)]

    admin.restore_register(backup)
    admin.revoke_certificate(lost)
    assert list(map(count_accepting_channels, lost_profiles + later_profiles)) == [0, 0, 2, 2]

    for register in (backup, None):
        for action, message in (
            (partial(admin.renew_certificate, lost), "is revoked"),
            (partial(admin.issue_certificate, lost), "keys that were revoked"),
            (partial(admin.issue_certificate, generate_node_name(), lost), "keys that were revoked"),
            (partial(admin.issue_certificate, later, "other-keys"), "already has a node"),
        ):
            admin.restore_register(register)
            with pytest.raises(UserError, match=message):
                action()
        admin.restore_register(register)
        assert (admin.get_state(lost), admin.get_state(later)) == ("revoked", "valid")

    admin.restore_register(backup)
    admin.revoke_certificate(later)
    assert not any(map(count_accepting_channels, lost_profiles + later_profiles))


def test_revocation_ends_open_event_streams_at_every_peer_and_stops_the_node(network, tmp_path):
    admin, name = create_admin(network, tmp_path), generate_node_name()
    profile = admin.issue_certificate(name)
    with ExitStack() as stack:
        streams = [
            stack.enter_context(open_raw_event_stream(network, profile, peer.organisation, peer.address))
            for peer in network.get_servers("peer")
        ]
        _, first_commit = propose_job(proposer := stack.enter_context(connect_client(network)))
        node_events, other_events = (
            stack.enter_context(client).events(MAIN_CHANNEL, first_commit.block_number)
            for client in (Client(profile), connect_client(network, ORGANISATION, "node"))
        )
        assert next(node_events) == next(other_events)

        assert admin.revoke_certificate(name) == f"{name} is revoked.\n"
        _, commit = propose_job(proposer)

        assert next(other_events).transaction_id == commit.transaction_id
        for stream in streams:
            with pytest.raises(grpc.RpcError) as error:
                for response in stream:
                    assert response.block_number < commit.block_number
            assert error.value.code() != grpc.StatusCode.DEADLINE_EXCEEDED
        with pytest.raises(LedgerError, match=f"certificate of {name} is revoked"):
            next(node_events)


def test_a_revoked_nodes_service_exits_with_the_cause(embedded_network, tmp_path):
    admin, name = create_admin(embedded_network, tmp_path), generate_node_name()
    admin.issue_certificate(name)
    (tmp_path / "node.toml").write_text(f'store = "127.0.0.1:1"\n[[nodes]]\nidentity = "{name}"\ndatasets = {{}}\n')
    # The service signals on standard output that it has subscribed.
    code = (
        "from fedloom.service.job_watcher import JobWatcher as watcher\n"
        "watcher._watch_existing_jobs = lambda self: print(flush=True)\n"
        "import fedloom_node.__main__"
    )
    command = [sys.executable, "-c", code, tmp_path / "node.toml"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as node:
        try:
            assert node.stdout.readline(), node.stderr.read()
            admin.revoke_certificate(name)
            assert node.wait(60) == 1
        finally:
            node.kill()
        assert f"The certificate of {name} is revoked" in node.stderr.read()


def test_revocation_ends_open_transfers(embedded_network, tmp_path):
    admin, name = create_admin(embedded_network, tmp_path), generate_node_name()
    profile, size, upload_started = admin.issue_certificate(name), 64 * CHUNK_BYTES, queue.SimpleQueue()
    with (large_file := tmp_path / "large").open("wb") as file:
        file.truncate(size)
    policy = SimpleNamespace(
        authorise_read=lambda *_: large_file, authorise_write=lambda *_: upload_started.put(1) or size
    )
    key, upload_chunks = BlobKey("job", MODELS, "0" * 64), queue.SimpleQueue()
    with ExitStack() as stack:
        address = f"{ports.HOST}:{stack.enter_context(ports.reserve_block())[0]}"
        aggregator = stack.enter_context(connect_client(embedded_network, "Org1", "aggregator"))
        membership = stack.enter_context(Membership(aggregator))
        stack.enter_context(serve_store(address, aggregator.profile, BlobStore(tmp_path / "store"), policy, membership))
        channel = stack.enter_context(open_channel(profile, address, profile.connection.tls_roots["Org1"].encode()))
        stack.callback(upload_chunks.put, None)
        options = {"metadata": ((KEY_HEADER, str(key)),), "timeout": 30}
        next(download := channel.unary_stream(f"/{SERVICE}/Get")(b"", **options))
        stalled_upload = channel.stream_unary(f"/{SERVICE}/Put").future(iter(upload_chunks.get, None), **options)
        upload_started.get()

        admin.revoke_certificate(name)

        assert stalled_upload.exception().code() == grpc.StatusCode.CANCELLED
        with pytest.raises(grpc.RpcError) as error:
            list(download)
        assert error.value.code() in (grpc.StatusCode.CANCELLED, grpc.StatusCode.PERMISSION_DENIED)


@pytest.mark.parametrize("kind", ["embedded", "fabric"])
def test_a_revocation_during_an_outage_is_pending_until_the_next_start(kind, request, tmp_path):
    if kind == "fabric":
        request.getfixturevalue("needs_fabric")
    start_network = partial(running, tmp_path / "network", embedded=kind == "embedded")
    with start_network() as network:
        admin = create_admin(network, tmp_path)
        profiles = [admin.issue_certificate("known")]
        backup = admin.back_up_register()
        profiles += [admin.renew_certificate("known"), admin.issue_certificate("hidden")]
    admin.restore_register(backup)

    for action in (partial(admin.renew_certificate, "known"), partial(admin.issue_certificate, "new")):
        with pytest.raises(JobError, match="No certificate was issued"):
            action()
    for name in ("known", "hidden"):
        with pytest.raises(JobError, match=f"revocation of {name} is pending"):
            admin.revoke_certificate(name)
        assert admin.get_state(name) == "pending"
    assert "ledger is unreachable" in run_cert_command("list", admin.organisation_path)
    assert any("known is pending" in result.text for result in diagnostics.run_diagnostics(network.directory)[0])
    shutil.copy(backup / "register.json", admin.organisation_path / "nodes")

    with start_network():
        assert not any(map(count_accepting_channels, profiles))
        assert (admin.get_state("known"), admin.get_state("hidden")) == ("revoked", "revoked")


def test_a_pending_revocation_binds_the_own_store_and_is_retried_in_a_running_network(tmp_path):
    with running(tmp_path / "network", embedded=True) as network, ExitStack() as stack:
        admin, identity = create_admin(network, tmp_path), network.identity(ORGANISATION, "aggregator", "aggregator")
        profile, address = (
            admin.issue_certificate("ward"),
            f"{ports.HOST}:{stack.enter_context(ports.reserve_block())[0]}",
        )
        aggregator = stack.enter_context(Client(Profile.load(identity)))
        membership = stack.enter_context(Membership(aggregator, identity))
        policy = SimpleNamespace(authorise_write=lambda *_: 1)
        stack.enter_context(serve_store(address, aggregator.profile, BlobStore(tmp_path / "store"), policy, membership))
        store = stack.enter_context(closing(StoreClient(profile, ORGANISATION, address)))
        config_path = write_config(network, ORGANISATION, tmp_path, store=address, home=str(admin.organisation_path))
        server = GatewayServer(config_path, stack)

        def is_refused_by_store():
            try:
                return not store.put_blob("job", MODELS, b"1")
            except StoreError as error:
                return "has revoked" in str(error)

        # Without its configuration, the ledger's process exits each time that the supervisor restarts it.
        ledger_config = network.directory / "ledger/config.json"
        moved_config = ledger_config.rename(tmp_path / "config.json")
        processes.restart_process(network.directory, "ledger")
        assert "is pending" in read_json(server.admin.post("certificates/ward/revoke"), 503)["detail"]
        page = read_json(server.viewer.get("certificates"))
        assert ([item["state"] for item in page["items"]], page["from_ledger"]) == (["pending"], False)
        assert server.read_log("ward") == [("Ada", "revoke certificate", "pending")]
        wait_until(is_refused_by_store)

        moved_config.rename(ledger_config)
        wait_until(lambda: admin.get_state("ward") == "revoked")
        assert not count_accepting_channels(profile)


def test_enrolment_before_the_first_start_works_and_cannot_revive_a_key(embedded_network, tmp_path):
    admin, name = create_admin(embedded_network, tmp_path), generate_node_name()
    revoked_profile = admin.issue_certificate(name)
    admin.revoke_certificate(name)
    # A member on its own host that has never started: no register, and peers that do not answer.
    copy = shutil.copytree(admin.organisation_path, tmp_path / "copy", ignore=shutil.ignore_patterns("nodes", "store"))
    with ports.reserve_block() as unused_ports:
        for file_name, changes in (
            ("organisation.json", {"local": False}),
            ("users/admin/connection.json", {"peers": [f"{ports.HOST}:{unused_ports[0]}"]}),
        ):
            (copy / file_name).write_text(json.dumps(json.loads((copy / file_name).read_text()) | changes))
        new_profile, revived_profile = map(Admin(copy, tmp_path).issue_certificate, (generate_node_name(), name))

    assert revived_profile.certificate != revoked_profile.certificate
    assert list(map(count_accepting_channels, (new_profile, revived_profile))) == [2, 0]


def test_certificates_are_managed_before_the_chaincode_has_registers(tmp_path):
    source = shutil.copytree(get_bundled_directory("chaincode"), tmp_path / "chaincode")
    rules = source / "rules/rules.go"
    rules.write_text(rules.read_text().replace('"Append"', '"Absent1"').replace('"Entries"', '"Absent2"'))
    with running(tmp_path / "network", embedded=True) as network, ExitStack() as stack:
        upgrade_network(network.directory, source)
        admin = create_admin(network, tmp_path)
        profiles, kept_profile = [admin.issue_certificate("lost")], admin.issue_certificate("kept")
        backup = admin.back_up_register()
        profiles.append(admin.renew_certificate("lost"))
        admin.restore_register(backup)
        admin.revoke_certificate("lost")
        assert not any(map(count_accepting_channels, profiles))
        admin.restore_register(backup)
        with pytest.raises(UserError, match="is revoked"):
            admin.renew_certificate("lost")
        config_path = write_config(network, ORGANISATION, tmp_path, store=network.get_peer_addresses("Org1")[0])
        secret = GatewayServer(config_path, stack).tokens["admin"]
        (network.identity(ORGANISATION, "admin", "admin") / "revoked-tokens.txt").unlink()
        read_json(GatewayServer(config_path, stack).create_client(secret).get("me"))

        upgrade_network(network.directory)
        admin.restore_register(None)
        admin.revoke_certificate("kept")
        assert not count_accepting_channels(kept_profile)


@pytest.mark.parametrize(
    ("digests", "is_due_at_once", "is_due_later"),
    [
        ({"Own": "a", "Other": "b"}, False, False),
        ({"Own": "a", "Other": "b", "Added": ""}, False, False),
        ({"Own": "changed", "Other": "b"}, True, True),
        ({"Own": "a", "Other": "changed"}, False, True),
        ({"Own": "a"}, False, True),
    ],
)
def test_another_member_cannot_keep_a_peer_restarting(digests, is_due_at_once, is_due_later):
    for restarted_at, expected in ((time.time(), is_due_at_once), (0, is_due_later)):
        state = SessionState(revocation_digests={"Own": "a", "Other": "b"}, restarted_at=restarted_at)
        assert state.is_restart_due(digests, "Own", MIN_RESTART_INTERVAL_SECONDS) == expected


def test_another_members_unreadable_revocation_list_is_skipped():
    assert not Organisation("Other", b"", b"", (b"\x30\x00",), ()).revoked_serial_numbers
