"""The store reloads its TLS configuration only when the members change, because a reload can crash gRPC."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import patch

import grpc

from fedloom.ledger.client import Client
from fedloom.ledger.membership import Membership
from fedloom.ledger.profile import Profile
from fedloom.ledger.store.blob_store import BlobStore
from fedloom.ledger.store.client import StoreClient
from fedloom.ledger.store.server import serve_store
from fedloom.network import ports


def test_tls_configuration_is_rebuilt_only_when_the_members_change(embedded_network, tmp_path):
    profiles = {
        name: Profile.load(embedded_network.identity(name, "aggregator", "aggregator")) for name in ("Org1", "Org2")
    }
    with Client(profiles["Org1"]) as client, Membership(client) as membership:
        all_members = dict(membership)
    members = {"Org1": all_members["Org1"]}
    build_config = grpc.ssl_server_certificate_configuration

    with (
        ports.reserve_block() as reserved,
        patch.object(grpc, build_config.__name__, wraps=build_config) as config_builder,
        serve_store(address := f"127.0.0.1:{reserved[0]}", profiles["Org1"], BlobStore(tmp_path), None, members),
    ):

        def can_connect(organisation):
            with closing(StoreClient(profiles[organisation], "Org1", address)) as store:
                return store.is_reachable()

        with ThreadPoolExecutor(4) as executor:
            assert all(executor.map(can_connect, ["Org1"] * 8))
        assert config_builder.call_count == 1
        members["Org2"] = all_members["Org2"]
        assert can_connect("Org2") and can_connect("Org2")
        assert config_builder.call_count == 2
