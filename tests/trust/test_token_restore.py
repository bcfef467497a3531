"""Restoring a gateway's files does not revive a revoked token."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import tomli_w

from fedloom.ledger.profile import Profile
from fedloom.network import ports
from tests.gateway.harness import GatewayServer, read_json
from tests.gateway.test_commands import run_cli
from tests.ledger.relay import Relay


@dataclass
class Host:
    """A directory with a gateway's identity and state. The gateway reaches the ledger through `relay`."""

    directory: Path
    relay: Relay

    @property
    def config_path(self) -> Path:
        return self.directory / "gateway.toml"

    def create_token(self, person: str) -> str:
        return run_cli("tokens", "create", self.config_path, person, "--role", "admin").strip()

    def back_up(self) -> Path:
        return shutil.copytree(self.directory, self.directory.with_name("backup"))

    def restore_backup(self, *subdirectories: str) -> None:
        for name in subdirectories:
            shutil.rmtree(self.directory / name)
            shutil.copytree(self.directory.with_name("backup") / name, self.directory / name)

    @contextmanager
    def serve_gateway(self) -> Iterator[GatewayServer]:
        with ExitStack() as stack:
            yield GatewayServer(self.config_path, stack)


@pytest.fixture
def host(network, tmp_path):
    identity = shutil.copytree(network.identity("Org1", "admin", "admin"), tmp_path / "host/identity")
    connection = Profile.load(identity).connection
    with Relay(connection.peers[0]) as relay, ports.reserve_block() as unused_ports:
        relayed_connection = connection.model_copy(update={"peers": (relay.address,)})
        (identity / "connection.json").write_text(relayed_connection.model_dump_json())
        config = {"identity": "identity", "folder": "state", "store": f"{ports.HOST}:{unused_ports[0]}"}
        (tmp_path / "host/gateway.toml").write_text(tomli_w.dumps(config))
        yield Host(tmp_path / "host", relay)


def get_user(server, secret, expected_status=200):
    return read_json(server.create_client(secret).get("me"), expected_status)


@pytest.mark.parametrize("restored", [("state",), ("state", "identity")])
def test_a_restored_token_stays_revoked_and_the_admin_is_told(host, restored):
    revoked, kept = host.create_token("Eve"), host.create_token("Kim")
    host.back_up()
    run_cli("tokens", "revoke", host.config_path, "Eve")
    host.restore_backup(*restored)

    with host.serve_gateway() as server:
        assert "revoked" in get_user(server, revoked, 401)["detail"]
        assert "of Eve" in get_user(server, kept)["notice"]
        assert ("the gateway", "revoke restored token", "done") in server.read_log("Eve")


def test_only_a_restore_makes_tokens_wait_for_the_ledger(host):
    revoked, kept = host.create_token("Eve"), host.create_token("Kim")
    host.back_up()
    run_cli("tokens", "revoke", host.config_path, "Eve")
    host.relay.cut_connections()
    with host.serve_gateway() as server:
        assert get_user(server, kept)["notice"] == ""

    host.restore_backup("state", "identity")
    with host.serve_gateway() as server:
        assert all("may have been restored" in get_user(server, secret, 503)["detail"] for secret in (revoked, kept))
        get_user(server, host.create_token("Rescue"))
    host.relay.allow_connections()
    with host.serve_gateway() as server:
        get_user(server, revoked, 401)
        get_user(server, kept)


def test_a_revocation_that_the_ledger_lacks_survives_a_restore_under_a_running_gateway(host):
    host.relay.cut_connections()
    secret, backup = host.create_token("Eve"), host.back_up()
    with host.serve_gateway() as server:
        get_user(server, secret)
        run_cli("tokens", "revoke", host.config_path, "Eve")
        with (
            closing(sqlite3.connect(backup / "state/tokens.db")) as old_database,
            closing(sqlite3.connect(host.directory / "state/tokens.db")) as database,
        ):
            old_database.backup(database)
        get_user(server, secret, 401)
