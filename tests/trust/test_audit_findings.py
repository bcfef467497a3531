"""An admin who audits a job through the gateway sees the audit's findings."""

from contextlib import ExitStack

from fedloom.service.config import AggregatorConfig, load_config
from scripts.drills import tiny_job
from scripts.drills.cluster import AGGREGATOR, create_cluster
from tests.gateway.harness import GatewayServer, write_config
from tests.gateway.test_commands import run_jobs_command
from tests.services.manual_node import encode_update, submit_update


def test_jobs_audit_prints_the_findings(embedded_network, tmp_path):
    job = tiny_job.build_job(rounds=1) | {"model": {"name": "linear"}, "defence": {"name": "none"}}
    job["data"]["clients"] = 4
    with create_cluster(embedded_network, job, tmp_path / "cluster") as cluster, ExitStack() as stack:
        cluster.start_services(None, AGGREGATOR)
        cluster.propose_job()
        for client_index in range(4):
            submit_update(cluster, client_index, encode_update(cluster, client_index))
        cluster.wait_for_final_round(1, attestation_count=3)
        store = load_config(AggregatorConfig, cluster.list_services("Org1", AGGREGATOR)[0].config).listen
        home = str(embedded_network.directory / "Org1")
        server = GatewayServer(write_config(embedded_network, "Org1", tmp_path, store=store, home=home), stack)
        cluster.wait_until(lambda: server.viewer.get(f"jobs/{cluster.job_name}/rounds/1").is_success)

        output = run_jobs_command(server, "audit", cluster.job_name)

    assert "Findings:\n  - Org1 entered 2 of the 4 nodes: half or more.\n" in output
    assert "Status: Verified, with 1 finding." in output
