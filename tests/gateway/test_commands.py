"""`fedloom jobs`, `fedloom tokens` and the gateway as a process."""

import csv
import json
import socket
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest
from typer.testing import CliRunner

from fedloom.common.errors import JobError, UserError
from fedloom.common.files import get_bundled_directory
from fedloom.tensors import weights
from fedloom_cli import remote_jobs
from fedloom_cli.gateway_client import GatewayClient
from fedloom_cli.main import app
from fedloom_gateway.config import GatewayConfig
from fedloom_gateway.service import run_gateway
from tests.gateway.harness import GatewayServer, generate_name, read_json, write_config
from tests.network.helpers import wait_until

INVITE_OPTIONS = ("--invite", "Org1=1", "--invite", "Org2=1", "--invite", "Org3=0")


def run_cli(*arguments, **environment):
    result = CliRunner().invoke(app, list(map(str, arguments)), env=environment, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_jobs_command(server, *arguments, role="admin"):
    return run_cli("jobs", *arguments, FEDLOOM_GATEWAY=server.url, FEDLOOM_TOKEN=server.tokens[role])


def test_cli_proposes_approves_declines_and_cancels_a_job(servers, tmp_path):
    (org1, org2, org3), job_name = servers, generate_name()
    (job_path := tmp_path / "job.toml").write_text('purpose = "[red]Clear\\u001b[2J"\n[pool]\nalpha = 0.1\n')
    run_jobs_command(org1, "propose", job_path, "--name", job_name, *INVITE_OPTIONS, "--set", "pool.labels=true")
    output = run_jobs_command(org2, "show", job_name)
    assert "awaits you" in output and "alpha = 0.1" in output and "with their labels" in " ".join(output.split())
    assert "[red]Clear\\x1b[2J" in output
    with pytest.raises(UserError, match="admin's token"):
        run_jobs_command(org2, "approve", job_name, "--node", "node-2", role="viewer")
    with pytest.raises(UserError, match="--no-nodes"):
        run_jobs_command(org2, "approve", job_name)
    job = json.loads(run_jobs_command(org2, "approve", job_name, "--node", "node-2", "--json"))
    assert job["actions"] == ["start", "cancel"]
    assert "start" in run_jobs_command(org2, "start", job_name)
    assert "Too much" in run_jobs_command(org3, "decline", job_name, "--reason", "Too much")
    for server in (org1, org2):
        run_jobs_command(server, "cancel", job_name, "--reason", "Too few")
    with pytest.raises(JobError, match="cancelled"):
        run_jobs_command(org1, "wait", job_name)
    assert any(line.split()[:2] == [job_name, "cancelled"] for line in run_jobs_command(org1, "list").splitlines())
    run_jobs_command(org3, "log", "--out", tmp_path / "log.csv")
    assert ["decline", job_name, "Too much"] in [
        row[4:7] for row in csv.reader((tmp_path / "log.csv").open(newline=""))
    ]


def test_cli_reads_and_audits_results_and_proposes_from_a_checkpoint(server, trained_job, tmp_path):
    assert "finished after 6 rounds" in run_jobs_command(server, "wait", trained_job)
    assert run_jobs_command(server, "rounds", trained_job).count("client 0:") == 6
    assert "6 times in a row" in run_jobs_command(server, "nodes", trained_job)
    assert run_jobs_command(server, "pool", trained_job).count("True") == 6
    run_jobs_command(
        server, "download", trained_job, "--out", tmp_path / "first", "--round", 1, "--attested", role="viewer"
    )
    first_digest = json.loads(run_jobs_command(server, "rounds", trained_job, "--json"))[0]["model_sha256"]
    assert weights.compute_digest((tmp_path / "first").read_bytes()) == first_digest
    assert "Status: Verified" in run_jobs_command(server, "audit", trained_job, "--report", tmp_path / "report.html")
    assert trained_job in (tmp_path / "report.html").read_text()

    run_jobs_command(server, "download", trained_job, "--out", tmp_path / "exported", "--round", 1)
    (job_path := tmp_path / "job.toml").write_text(f"model.start = {json.dumps(str(tmp_path / 'exported'))}")
    run_jobs_command(server, "propose", job_path, "--name", job_name := generate_name(), *INVITE_OPTIONS)
    assert server.gateway.mirror.get_job(job_name).snapshot.record.proposal.model_digest == first_digest


def test_wait_command_prints_rounds_and_only_persistent_status_messages(server, monkeypatch):
    def build_job_detail(final_round_count, status_message):
        return {
            "ending": "",
            "phase": "running",
            "final_rounds": final_round_count,
            "rounds": 2,
            "waiting": status_message,
        }

    responses = [
        build_job_detail(0, "A moment."),
        *[build_job_detail(1, "For Org3.")] * 4,
        build_job_detail(2, "") | {"ending": "rounds"},
    ]
    monkeypatch.setattr(GatewayClient, "send_request", lambda *_: responses.pop(0))
    monkeypatch.setattr(remote_jobs, "time", SimpleNamespace(monotonic=lambda: -6 * len(responses)))
    monkeypatch.setattr(remote_jobs, "_POLL_INTERVAL_SECONDS", 0)
    output = run_jobs_command(server, "wait", "any").splitlines()
    assert output == ["Round 1 of 2 is final.", "For Org3.", "The job finished after 2 rounds."]


def test_a_job_file_that_names_local_files_is_proposed_without_them(server):
    job_path = get_bundled_directory("jobs") / "heart-disease.toml"
    arguments = (job_path, "--name", generate_name(), *INVITE_OPTIONS, "--json")
    requirements = json.loads(run_jobs_command(server, "propose", *arguments))["asks"]
    assert (requirements["dataset"], requirements["terms"]["clients"]) == ("heart-disease", 2)
    assert "cleveland" not in str(requirements)


def test_cli_requires_a_gateway_and_token_and_refuses_remote_plain_http(server):
    with pytest.raises(UserError, match="expose the token"):
        run_cli("jobs", "--gateway", server.url.replace("127.0.0.1", "0.0.0.0"), "--token", "secret", "list")
    with pytest.raises(UserError, match="FEDLOOM_GATEWAY"):
        run_cli("jobs", "list", FEDLOOM_GATEWAY="", FEDLOOM_TOKEN="secret")
    with pytest.raises(UserError, match="FEDLOOM_TOKEN"):
        run_cli("jobs", "--gateway", server.url, "list", FEDLOOM_TOKEN="")


def test_tokens_are_created_listed_and_revoked_while_the_gateway_runs(server):
    secret = run_cli("tokens", "create", server.config_path, "Zoë Ng").strip()
    user = read_json((client := server.create_client(secret)).get("me"))
    assert (user["person"], user["role"]) == ("Zoë Ng", "viewer")
    output = run_cli("tokens", "list", server.config_path)
    assert secret not in output
    run_cli("tokens", "revoke", server.config_path, output.splitlines()[-1].split()[0])
    read_json(client.get("me"), 401)
    assert [entry.action for entry in server.gateway.action_log.list_entries(0, 2)] == ["revoke token", "create token"]
    for invalid_arguments in (
        ("create", server.config_path, " "),
        ("create", server.config_path, "A", "--days", 0),
        ("revoke", server.config_path, "x"),
    ):
        with pytest.raises(UserError):
            run_cli("tokens", *invalid_arguments)


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        ({"listen": "0.0.0.0:0"}, "without encryption"),
        ({"listen": "[::]:0"}, "without encryption"),
        ({"listen": "8440"}, "host:port"),
        ({"home": ""}, "home: the path is empty"),
        ({"models": {"ours": "model.py"}}, "names no function"),
        ({"stor": "127.0.0.1:1"}, "Did you mean store"),
    ],
)
def test_invalid_configuration_raises_user_error(server, embedded_network, tmp_path, keys, expected_message):
    with pytest.raises(UserError, match=expected_message):
        GatewayConfig.from_file(
            write_config(embedded_network, "Org1", tmp_path, store=server.gateway.config.store, **keys)
        )


def test_a_model_beside_the_configuration_can_be_proposed(server, embedded_network, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "beside.py").write_text("from tests.privacy.models import build_small")
    keys = {"store": server.gateway.config.store, "models": {"ours": "beside:build_small"}}
    with ExitStack() as stack:
        new_server = GatewayServer(write_config(embedded_network, "Org1", tmp_path, **keys), stack)
        assert (
            new_server.get_job(new_server.propose_job(model={"name": "beside:build_small"}))["asks"]["model"] == "ours"
        )


def test_port_in_use_raises_user_error(server, embedded_network, tmp_path):
    keys = {"store": server.gateway.config.store, "listen": server.url.removeprefix("http://")}
    with pytest.raises(UserError, match="cannot listen"):
        run_gateway(write_config(embedded_network, "Org1", tmp_path, **keys))


def test_process_serves_tls_without_torch_and_exits_on_sigterm(server, trained_job, embedded_network, tmp_path):
    organisation_directory = embedded_network.directory / "Org1"
    tls = {
        "certificate": str(organisation_directory / "users/aggregator/tls-cert.pem"),
        "key": str(organisation_directory / "users/aggregator/tls-key.pem"),
    }
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        listen = f"127.0.0.1:{probe_socket.getsockname()[1]}"
    config_path = write_config(
        embedded_network, "Org1", tmp_path, store=server.gateway.config.store, listen=listen, tls=tls
    )
    environment = {
        "FEDLOOM_GATEWAY": f"https://{listen}",
        "FEDLOOM_TOKEN": run_cli("tokens", "create", config_path, "Ada"),
    }

    def list_rounds():
        assert process.poll() is None
        try:
            return run_cli(
                "jobs", "--ca", organisation_directory / "tls-ca/cert.pem", "rounds", trained_job, **environment
            )
        except JobError:
            return None

    with subprocess.Popen([sys.executable, "-m", "fedloom_gateway", config_path]) as process:
        try:
            assert "client 0:" in wait_until(list_rounds)
            with pytest.raises(JobError, match="CERTIFICATE_VERIFY_FAILED"):
                run_cli("jobs", "list", **environment)
            if psutil.LINUX:
                assert not any("libtorch" in mapped.path for mapped in psutil.Process(process.pid).memory_maps())
        finally:
            process.terminate()
    assert process.returncode == 0
