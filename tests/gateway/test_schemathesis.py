import subprocess
import sys
from contextlib import ExitStack

import tomli_w

from tests.gateway.harness import GatewayServer, write_config


def test_schemathesis_finds_no_server_error(server, trained_job, embedded_network, tmp_path):
    """Most of its calls name a real job. This gateway has no `home`, so it revokes no node of other tests."""
    settings = {
        "dictionaries": {"jobs": {"values": [trained_job, server.propose_job()]}},
        "parameters": {"path.job": {"dictionary": "jobs", "probability": 0.7}},
    }
    (tmp_path / "schemathesis.toml").write_text(tomli_w.dumps(settings))
    with ExitStack() as stack:
        fuzzed_server = GatewayServer(
            write_config(embedded_network, "Org1", tmp_path, store=server.gateway.config.store), stack
        )
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{fuzzed_server.url}/api/openapi.json"]
        command += ["-H", f"Authorization: Bearer {fuzzed_server.tokens['admin']}", "--exclude-path", "/api/events"]
        command += ["--checks", "not_a_server_error,response_schema_conformance", "--phases", "coverage,fuzzing"]
        command += ["--max-examples", "10", "--seed", "1", "--generation-database", "none", "--request-timeout", "120"]
        command += ["--suppress-health-check", "all"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert fuzzed_server.read_log(trained_job)
