"""The process supervisor's restart policies and shutdown, and the files it shares with earlier releases."""

import json
import signal
import subprocess
import sys
import time
from dataclasses import replace
from hashlib import sha256
from itertools import pairwise

import psutil
import pytest

from fedloom.network import processes, start_network
from fedloom.network.processes import ProcessSpec, ProcessStatus
from fedloom.network.supervisor import ProcessFailedError, RestartPolicy, Supervisor
from tests.network.helpers import get_process_ids, wait_until

SLEEP, EXIT_WITH_ERROR, KILL_SELF = "exec sleep 60", "exit 3", "kill -KILL $$"


class ShellSupervisor(Supervisor):
    """Supervises shell scripts, by name, until `is_finished(supervisor)` is true."""

    def __init__(self, scripts, policy, is_finished=lambda _: False, grace_seconds=0):
        super().__init__(grace_seconds)
        self.scripts, self._policy, self._is_finished = scripts, policy, is_finished
        self.started, self.return_codes = [], []

    def should_continue(self):
        return not self._is_finished(self)

    def get_specs(self):
        return self.scripts

    def get_restart_policy(self, spec):
        return self._policy

    def create_process(self, spec):
        return subprocess.Popen(["sh", "-c", spec])

    def on_start(self, name):
        self.started.append(self.children[name])

    def on_exit(self, name, return_code):
        self.return_codes.append(return_code)


def test_exited_process_is_restarted_no_sooner_than_the_minimum_interval():
    supervisor = ShellSupervisor({"a": EXIT_WITH_ERROR}, RestartPolicy(0.3), lambda self: len(self.started) == 3)
    supervisor.run()
    assert supervisor.return_codes == [3, 3]
    assert [child.restart_count for child in supervisor.started] == [0, 1, 2]
    assert all(second.start_time - first.start_time >= 0.3 for first, second in pairwise(supervisor.started))


@pytest.mark.parametrize(("script", "return_code", "start_count"), [(EXIT_WITH_ERROR, 3, 1), (KILL_SELF, -9, 3)])
def test_error_exit_or_restart_limit_stops_all_processes(script, return_code, start_count):
    policy = RestartPolicy(restart_after_error=False, max_restart_count=2)
    supervisor = ShellSupervisor({"healthy": SLEEP, "failing": script}, policy)
    with pytest.raises(ProcessFailedError) as raised:
        supervisor.run()
    assert (raised.value.process_name, raised.value.return_code) == ("failing", return_code)
    assert sum(child.spec == script for child in supervisor.started) == start_count
    assert supervisor.children["healthy"].handle.returncode == -signal.SIGKILL


def test_restarts_outside_the_window_do_not_count_towards_the_limit():
    policy = RestartPolicy(max_restart_count=1, window_seconds=0.05)
    supervisor = ShellSupervisor({"a": KILL_SELF}, policy, lambda self: len(self.started) == 4)
    supervisor.run()
    assert supervisor.children["a"].restart_count == 3


def test_process_is_replaced_when_its_spec_changes():
    def change_spec_once(supervisor):
        if supervisor.started:
            supervisor.scripts = {"a": "exec sleep 61"}
        return len(supervisor.started) == 2

    supervisor = ShellSupervisor({"a": SLEEP}, RestartPolicy(), change_spec_once, grace_seconds=30)
    supervisor.run()
    assert [child.handle.returncode for child in supervisor.started] == [-signal.SIGKILL, -signal.SIGTERM]
    assert (supervisor.children["a"].restart_count, supervisor.return_codes) == (0, [])


def test_process_that_ignores_sigterm_is_killed_after_the_grace_period(tmp_path):
    script = f"trap '' TERM; touch '{tmp_path}/ready'; {SLEEP}"
    supervisor = ShellSupervisor({"a": script}, RestartPolicy(), lambda _: (tmp_path / "ready").exists(), 0.5)
    supervisor.run()
    assert supervisor.children["a"].handle.returncode == -signal.SIGKILL
    assert time.monotonic() - supervisor.children["a"].start_time >= 0.5


def test_plan_and_status_entries_keep_their_stored_keys():
    entry = {"name": "a", "command": ["b"], "environment": {"C": "d"}, "pause": 5, "port": 7059}
    spec = ProcessSpec.from_json(entry)
    assert (spec.to_json(), spec.digest) == (entry, sha256(json.dumps(entry, sort_keys=True).encode()).hexdigest())
    status = {"name": "a", "pid": 1, "restarts": 2, "program": spec.digest}
    assert ProcessStatus.from_json(status).to_json() == status


def test_running_plan_that_names_renamed_modules_is_migrated(network_directory):
    start_network(network_directory, embedded=True, detach=False)
    ledger_pid = get_process_ids(network_directory)["ledger"]
    old_spec = ProcessSpec("Org1/gateway", [sys.executable, "-P", "-m", "gateway", "gateway.toml"], {}, 5)
    processes.add_to_plan(network_directory, [old_spec])
    wait_until(lambda: old_spec.name in get_process_ids(network_directory))

    start_network(network_directory, embedded=True)

    expected_command = [sys.executable, "-P", "-m", "fedloom_gateway", "gateway.toml"]
    assert processes.read_plan(network_directory)[-1] == replace(old_spec, command=expected_command)
    pids = get_process_ids(network_directory)
    assert psutil.Process(pids[old_spec.name]).cmdline()[1:] == expected_command[1:]
    assert pids["ledger"] == ledger_pid
