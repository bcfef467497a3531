"""`fedloom run`: equal results to `simulate`, and recovery from interruptions."""

import os
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest
import tomli_w

import fedloom
from fedloom import network as networks
from fedloom.common.errors import JobError, UserError
from fedloom.experiments.hosting import ledger_waiter
from fedloom.metrics.results import Result
from fedloom.service import job_watcher
from fedloom_node.service import run_service
from scripts.drills import tiny_job
from tests.network.helpers import wait_until

SMALL_DATA = {"clients": 7, "samples_per_client": 60, "test_samples": 150}
CUSTOM_MODEL_UNDER_ATTACK = {
    "rounds": 4,
    "data": SMALL_DATA,
    "model": {"name": "tests.services.custom_models:build_model_with_buffers"},
    "train": {"epochs": 3, "batch_size": 16, "learning_rate": 0.1},
    "federation": {"sampled_share": 0.7, "min_accuracy": 0.3},
    "pool": {"alpha": 0.1, "difficulty": 8},
    "attack": {"clients": [0], "start_round": 3, "poisoned_share": 1.0, "scale": 10.0},
}
LABELLED_POOL_WITH_TARGET = {
    "rounds": 30,
    "target_accuracy": 0.6,
    "data": SMALL_DATA | {"beta": 1.0},
    "train": {"epochs": 3, "batch_size": 16, "learning_rate": 0.2},
    "federation": {"weighting": "samples"},
    "pool": {"alpha": 0.2, "labels": True, "difficulty": 8},
    "defence": {"name": "fld"},
}


def get_deterministic_fields(result):
    """Return the parts of `result` that must be equal in a simulation and on a ledger."""
    rounds = [record.model_dump(exclude={"seconds", "attested", "dissenters"}) for record in result.rounds]
    return rounds, result.pool, result.ending, result.model_sha256


def assert_equals_simulation(result, job, directory):
    expected = fedloom.simulate(job, directory / "simulated", workers=1)
    for record in expected.rounds:  # A ballot does not hold the measured accuracy.
        record.rejected = {
            client: re.sub(r"is [\d.]+%, below [\d.]+%$", "is below federation.min_accuracy", reason)
            for client, reason in record.rejected.items()
        }
    assert get_deterministic_fields(result) == get_deterministic_fields(expected)


def run_and_compare(job, network, directory):
    """Run `job` on `network`, check the result against a simulation, and return it."""
    job = job | {"device": "cpu"}
    result = fedloom.run(job, directory / "run", network=network.directory)
    assert_equals_simulation(result, job, directory)
    assert result.ledger == network.kind
    assert not any(record.dissenters for record in result.rounds)
    return result


def find_absolute_paths(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [path for item in items for path in find_absolute_paths(item)]
    return [Path(value)] if str(value).startswith("/") else []


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_run_ends_on_the_simulated_model_and_gives_each_service_only_its_organisations_files(network, tmp_path):
    result = run_and_compare(CUSTOM_MODEL_UNDER_ATTACK, network, tmp_path)

    assert "accuracy on held-out data" in result.rounds[-1].rejected["0"]
    assert all(len(record.accepted) + len(record.rejected) == 5 for record in result.rounds)
    for organisation in network.organisations:
        config_paths = (tmp_path / "run/organisations" / organisation).glob("*.toml")
        paths = find_absolute_paths([tomllib.loads(config_path.read_text()) for config_path in config_paths])
        assert len(paths) >= 7
        assert all(set(path.parts) & set(network.organisations) == {organisation} for path in paths)
    assert not [path for path in (tmp_path / "run").rglob("*") if path.name in ("pool", "keys", "node-0.safetensors")]


def test_run_reaches_the_target_accuracy_in_the_same_round_as_simulate(network, tmp_path):
    result = run_and_compare(LABELLED_POOL_WITH_TARGET, network, tmp_path)

    assert result.ending == "target"
    assert len(result.rounds) > 1
    assert result.pool.samples == 7 * 12


def test_interrupted_or_killed_run_leaves_no_process_and_the_same_command_resumes_it(network, tmp_path):
    job = tiny_job.build_job(rounds=5) | {"model": {"name": "tests.services.custom_models:build_stalling_model"}}
    output_directory = tmp_path / "out"
    stall_options = {"env": os.environ | {"STALL": "1"}, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    (tmp_path / "job.toml").write_text(tomli_w.dumps(job))
    command = [sys.executable, "-m", "fedloom_cli", "run", tmp_path / "job.toml", "--out", output_directory]
    command += ["--network", network.directory] if network.kind == "fabric" else []

    for signal_number in (signal.SIGKILL,) if network.kind == "fabric" else (signal.SIGINT, signal.SIGKILL):
        with subprocess.Popen(command, text=True, **stall_options) as process:
            first_lines = []
            assert any(first_lines.append(line) or line.startswith("round") for line in process.stdout), first_lines
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal_number)
            assert "Traceback" not in process.stdout.read()
        assert len(descendants) > 6
        wait_until(lambda: not any(map(is_alive, descendants)))  # noqa: B023
        assert Result.load(output_directory).ending is None

    assert subprocess.run(command, capture_output=True).returncode == 0
    assert_equals_simulation(Result.load(output_directory), job, tmp_path)


def test_run_restarts_a_killed_service_and_reports_a_stopped_network_in_one_message(tmp_path, monkeypatch):
    def kill_node_then_network(record):
        pid_file = tmp_path / "out/organisations/Org2/nodes-0.pid"
        pids.append(int(pid_file.read_text()))
        if record.round == 1:
            os.kill(pids[0], signal.SIGKILL)
        elif pids[-1] != pids[0]:
            monkeypatch.setattr(ledger_waiter, "_OUTAGE_SECONDS", 1)
            networks.stop_network(tmp_path / "net")

    pids = []
    with networks.running(tmp_path / "net", embedded=True), pytest.raises(JobError, match="same command resumes"):
        fedloom.run(tiny_job.build_job(), tmp_path / "out", network=tmp_path / "net", on_round=kill_node_then_network)
    assert len(set(pids)) == 2
    with pytest.raises(UserError, match="is not running"):
        fedloom.run(tiny_job.build_job(), tmp_path / "out", network=tmp_path / "net")
    monkeypatch.setattr(job_watcher, "_CONNECT_TIMEOUT_SECONDS", 0)
    with pytest.raises(UserError, match="Check that the network is up"):
        run_service(tmp_path / "out/organisations/Org2/nodes-0.toml")
