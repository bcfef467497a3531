"""Sweeps on a real Ray, on loopback."""

import csv
import ipaddress
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from fedloom import JobError, Result, UserError, load_job, simulate
from fedloom.common.retry import poll_until
from fedloom.experiments.sweeps import sweep
from tests.file_modes import assert_private

cluster_utils = pytest.importorskip("ray.cluster_utils")
isolate_ray = pytest.importorskip("fedloom.experiments.sweeps.cluster").isolate_ray

USER_CODE = """
import os, pathlib, signal, sys, time, torch

def build_linear():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))

def build_on_two_nodes():
    # The copy that was sent to a cluster waits until two nodes have called it.
    if not __file__.startswith(PROJECT_DIRECTORY):
        pathlib.Path(PROJECT_DIRECTORY, "node-" + sys.modules["ray"].get_runtime_context().get_node_id()).touch()
        while len(list(pathlib.Path(PROJECT_DIRECTORY).glob("node-*"))) < 2:
            time.sleep(0.05)
    return build_linear()

def raise_error():
    raise ValueError("no such layer")

def kill_worker():
    os.kill(os.getpid(), signal.SIGKILL)

def build_after_blocking():
    pathlib.Path(PROJECT_DIRECTORY, "blocked").touch()
    while pathlib.Path(PROJECT_DIRECTORY, "hold").exists():
        time.sleep(0.05)
    return build_linear()
"""
COMMAND = """
import sys, fedloom_cli.main
try:
    fedloom_cli.main.main()
finally:
    print("torch in the driver:", "torch" in sys.modules)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    directory = tmp_path / "a user's $directory"
    directory.mkdir()
    (directory / "swept_models.py").write_text(f"PROJECT_DIRECTORY = {str(directory)!r}" + USER_CODE)
    (directory / "job.toml").write_text('rounds = 3\ndevice = "cpu"\n[data]\nbeta = 1.0\n')
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield directory
    sys.modules.pop("swept_models", None)


def start_sweep_command(*arguments):
    command_line = [sys.executable, "-c", COMMAND, "sweep", "job.toml", "--out", "out", *arguments]
    return psutil.Popen(command_line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def read_statuses(project):
    with (project / "out/results.csv").open(newline="") as file:
        return [(row["status"], row["error"]) for row in csv.DictReader(file)]


def list_digests_and_accuracies(result):
    return [(round_result.model_sha256, round_result.accuracy) for round_result in result.rounds]


def iterate_live_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                yield process


def stop_blocked_sweep(project, driver, signal_number):
    """Signal the driver once a trial blocks, and wait for all its processes. Return their addresses and commands."""
    try:
        poll_until(lambda: (project / "blocked").exists() or driver.poll() is not None, interval_seconds=0.05)
        assert driver.poll() is None, driver.stdout.read()
        processes = [driver, *driver.children(recursive=True)]
        sockets = [socket for process in processes for socket in process.net_connections()]
        commands = " ".join(" ".join(process.cmdline()[:3]) for process in processes)
        agents = [process for process in processes if process.cmdline()[0].strip().endswith("Agent")]
    finally:
        driver.send_signal(signal_number)
    driver.wait()
    for agent in agents if signal_number == signal.SIGKILL else ():
        agent.kill()  # they would take a minute to time out
    poll_until(lambda: not any(iterate_live_processes(processes)), interval_seconds=0.05)
    driver.stdout.close()
    (project / "blocked").unlink()
    return {ipaddress.ip_address(socket.laddr.ip.removeprefix("::ffff:")) for socket in sockets}, commands


def test_a_two_node_cluster_gives_the_same_results_as_simulate(project):
    over, changes = {"pool.alpha": [0, 0.1], "seed": [1, 2]}, {"model.name": "swept_models:build_on_two_nodes"}
    resumed = project / "remote/pool.alpha=0,seed=1"
    with pytest.raises(ZeroDivisionError):
        simulate(load_job("job.toml", changes), resumed, on_round=lambda _: 1 / 0, workers=1)
    with isolate_ray():
        cluster = cluster_utils.Cluster(initialize_head=True, head_node_args={"include_dashboard": False})
        cluster.add_node()
    round_events = []
    try:
        trials = sweep(
            "job.toml",
            "remote",
            over,
            changes=changes,
            address=cluster.address,
            on_round=lambda round_result, trial: round_events.append((round_result.round, trial.directory.exists())),
        )
    finally:
        cluster.shutdown()
    assert [trial.error for trial in trials] == [None] * 4
    assert sorted(round_events) == sorted([(2, True), (3, True)] + [(1, False), (2, False), (3, False)] * 3)
    assert len(list(project.glob("node-*"))) == 2 and not (resumed / ".unfinished").exists()
    assert_private(project / "remote")

    for index, trial in enumerate(trials):
        expected = simulate(
            load_job("job.toml", changes | trial.settings), directory := project / str(index), workers=1
        )
        assert list_digests_and_accuracies(Result.load(trial.directory)) == list_digests_and_accuracies(expected)
        assert (trial.directory / "model.safetensors").read_bytes() == (directory / "model.safetensors").read_bytes()
    assert len({trial.result.model_sha256 for trial in trials}) == 4


def test_a_stopped_sweep_leaves_no_process_and_resumes_past_failed_trials(project):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    (project / "hold").touch()
    models = "model.name=mlp,swept_models:build_linear,swept_models:build_after_blocking"
    addresses, commands = stop_blocked_sweep(
        project, start_sweep_command("--workers", "1", "--over", models), signal.SIGKILL
    )
    assert addresses and all(address.is_loopback for address in addresses)
    assert "gcs_server" in commands and "dashboard.py" not in commands
    modification_times = {path: path.stat().st_mtime_ns for path in project.glob("out/*/result.json")}
    assert len(modification_times) == 2

    code = project / "swept_models.py"
    code.write_text(code.read_text().replace("Linear(64, 10)", "Linear(64, 10, bias=False)"))
    (project / "hold").unlink()
    more_models = models.replace("mlp", "mlp,swept_models:kill_worker,swept_models:raise_error")
    driver = start_sweep_command("--workers", "1", "--tensorboard", "--over", more_models)
    output = driver.communicate()[0]
    assert driver.returncode == 1 and "5 trials, 1 finished already" in output, output
    assert "3 of 5 trials failed" in output and "torch in the driver: False" in output
    expected = [
        ("finished", ""),
        ("failed", "died"),
        ("failed", "no such layer"),
        ("failed", "differs"),
        ("finished", ""),
    ]
    for (status, error), (expected_status, cause) in zip(read_statuses(project), expected, strict=True):
        assert status == expected_status and cause in error
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    [logs] = project.glob("out/tensorboard/*blocking*")
    assert [event.step for event in reader.EventAccumulator(str(logs)).Reload().Scalars("accuracy")] == [1, 2, 3]


def test_ctrl_c_leaves_no_process_and_a_table_of_what_has_finished(project):
    (project / "hold").touch()
    driver = start_sweep_command("--workers", "1", "--over", "model.name=mlp,swept_models:build_after_blocking")
    stop_blocked_sweep(project, driver, signal.SIGINT)
    assert driver.returncode == 130
    assert read_statuses(project) == [("finished", ""), ("unfinished", "")]


def test_a_cluster_needs_the_absolute_path_of_a_starting_model(tmp_path):
    with pytest.raises(UserError, match="absolute path"):
        sweep({"model": {"start": "model.safetensors"}}, tmp_path, {"seed": [1]}, address="127.0.0.1")


def test_a_ray_that_does_not_start_gives_a_message(tmp_path, monkeypatch):
    def raise_timeout(*_, **__):
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr("ray.init", raise_timeout)
    with pytest.raises(JobError, match=r"Ray did not start \(The current node timed out"):
        sweep({"rounds": 1}, tmp_path, {"seed": [1]})
