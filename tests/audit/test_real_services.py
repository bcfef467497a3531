"""The audit and the anchor with real nodes and aggregators."""

import socket

import pytest
from typer.testing import CliRunner

import fedloom
from fedloom.audit import Anchors, verify
from fedloom.ledger.anchor import EvmClient
from fedloom.service.config import AggregatorConfig, load_config
from fedloom_cli.main import app
from scripts.drills import tiny_job
from scripts.drills.cluster import AGGREGATOR, create_cluster


@pytest.fixture
def network(module_network):
    return module_network


def test_run_writes_a_bundle_whose_audit_gives_the_runs_results(network, tmp_path):
    attack = {"clients": [0], "scale": 50}
    job = tiny_job.build_job(3, keep_rounds=2) | {"pool": {"alpha": 0.2, "difficulty": 1}, "attack": attack}
    result = fedloom.run(job, tmp_path, network=network.directory)
    audit = verify(tmp_path / "audit")
    assert (audit.failure, audit.model, audit.pool) == (None, result.model_sha256, result.pool.sha256)
    assert audit.rounds == 3 and audit.recomputed >= 2 and not audit.findings
    for client_index, node in audit.contributors.items():
        assert node.accepted == sum(str(client_index) in record.accepted for record in result.rounds)
    assert next(iter(audit.contributors[0].rejections)).startswith("Filtered by the defence: ")


def test_a_job_ends_while_the_evm_is_unreachable_and_is_anchored_afterwards(network, tmp_path):
    pytest.importorskip("eth_tester")
    from tests.audit.evm import LocalEvm

    local_evm = LocalEvm()
    account, key_path = local_evm.create_funded_account(tmp_path)
    with socket.socket() as unlistening_socket, create_cluster(network, tiny_job.build_job(3), tmp_path) as cluster:
        unlistening_socket.bind(("127.0.0.1", 0))
        port, (service,) = unlistening_socket.getsockname()[1], cluster.list_services("Org1", AGGREGATOR)
        with service.config.open("a") as config:
            config.write(f'\n[anchor]\nrpc = "http://127.0.0.1:{port}"\nkey = "../{key_path.name}"\nevery = 1\n')
        cluster.start_services()
        cluster.propose_job()
        cluster.wait_for_final_round(3, attestation_count=3)
        cluster.wait_until(lambda: "The ledger was not anchored" in cluster.read_log("Org1", AGGREGATOR))
        unlistening_socket.close()
        with local_evm.serve_rpc(port) as rpc_url:
            cluster.wait_until(lambda: "Anchored block" in cluster.read_log("Org1", AGGREGATOR))
            hashes = list(EvmClient(rpc_url).list_anchors(account))
        identity, address = (
            network.identity("Org1", "admin", "admin"),
            load_config(AggregatorConfig, service.config).listen,
        )
        arguments = [cluster.job_name, "--identity", identity, "--store", address, "--out", tmp_path / "audit"]
        completed = CliRunner().invoke(app, ["export", *map(str, arguments)])
        assert completed.exit_code == 0, completed.exception
    audit = verify(tmp_path / "audit", anchors=Anchors("the account", hashes))
    assert (audit.failure, audit.recomputed) == (None, 3)
    assert "which hold the whole job" in audit.proved[-1]
