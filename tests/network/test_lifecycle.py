"""Starting, resuming, supervising and stopping a local network."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedloom.common.errors import JobError, UserError
from fedloom.network import get_network_status, open_network, running, start_network, stop_network
from fedloom.network.fabric_release import require_fabric_binaries
from tests.ledger.calls import propose_job
from tests.network.helpers import (
    build_fake_fabric,
    connect_client,
    find_processes_in,
    get_process_ids,
    list_jobs,
    start_network_command,
    wait_until,
    write_executables,
)


@pytest.fixture(params=["embedded", "fabric"])
def embedded(request):
    if request.param == "fabric":
        request.getfixturevalue("needs_fabric")
    return request.param == "embedded"


def test_ledger_survives_a_stop_a_move_and_a_killed_supervisor(network_directory, embedded, monkeypatch):
    monkeypatch.setenv("CORE_PEER_LISTENADDRESS", "not an address")
    monkeypatch.setenv("FABRIC_CFG_PATH", "nowhere")
    original_directory = network_directory.with_name("before")
    with running(original_directory, embedded=embedded) as created, connect_client(created) as client:
        first_job, _ = propose_job(client)
        initial_pids = get_process_ids(original_directory)
        assert start_network(original_directory, embedded=embedded) == created
        assert get_process_ids(original_directory) == initial_pids
    assert not find_processes_in(original_directory)

    original_directory.rename(network_directory)
    with pytest.raises(UserError, match=r"is not running. Start it with `fedloom network up"):
        open_network(network_directory)
    with connect_client(start_network(network_directory, embedded=embedded, detach=False)) as client:
        second_job, _ = propose_job(client)

    orphan_pids = get_process_ids(network_directory)
    os.kill(orphan_pids["supervisor"], signal.SIGKILL)
    wait_until(lambda: not get_network_status(network_directory).is_running)
    resumed = start_network(network_directory, embedded=embedded, detach=False)
    assert {process.pid for process in find_processes_in(network_directory)}.isdisjoint(orphan_pids.values())
    assert resumed.id == created.id
    assert list_jobs(resumed) == sorted([first_job, second_job])
    stop_network(network_directory)
    assert not find_processes_in(network_directory)


def test_commands_start_show_and_stop_a_detached_network(network_directory):
    assert "is running" in start_network_command("up", "--embedded", network_directory).communicate()[0]
    status_output = start_network_command("status", network_directory).communicate()[0]
    network = open_network(network_directory)
    assert list_jobs(network) == []
    assert all(f"{name}  gateway {network.get_gateway_url(name)}" in status_output for name in network.organisations)
    assert f" {get_process_ids(network_directory)['ledger']} " in status_output
    assert {"Org3/gateway", "Org3/aggregator"} <= get_process_ids(network_directory).keys()
    for _ in range(2):
        assert "is stopped" in start_network_command("down", network_directory).communicate()[0]
    assert not find_processes_in(network_directory)
    assert "is not running" in start_network_command("status", network_directory).communicate()[0]


def test_concurrent_starts_share_no_port_and_create_one_network_per_directory(network_directory):
    other_directory = network_directory.with_name("other")
    with ThreadPoolExecutor() as executor:
        first, same, second = executor.map(
            lambda directory: start_network(directory, embedded=True, detach=False),
            [network_directory, network_directory, other_directory],
        )
    assert set(first.ports).isdisjoint(second.ports)
    assert first == same
    stop_network(other_directory)
    assert len(find_processes_in(network_directory)) == 3
    assert list_jobs(first) == []


def test_killed_process_is_restarted(network_directory):
    network = start_network(network_directory, embedded=True, detach=False)
    killed_pid = get_process_ids(network_directory)["ledger"]
    os.kill(killed_pid, signal.SIGKILL)
    wait_until(lambda: get_process_ids(network_directory)["ledger"] not in (killed_pid, None))
    start_network(network_directory, embedded=True)
    assert [process.name for process in get_network_status(network_directory).processes if process.restart_count] == [
        "ledger"
    ]
    assert list_jobs(network) == []


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interrupted_start_leaves_no_process(network_directory, embedded, signal_number):
    command = start_network_command("up", *["--embedded"] * embedded, network_directory)
    wait_until(lambda: (network_directory / "processes.json").exists())
    command.send_signal(signal_number)
    command.communicate()
    assert command.returncode != 0
    if signal_number == signal.SIGKILL:
        wait_until(lambda: not find_processes_in(network_directory))
    assert not find_processes_in(network_directory)
    assert not get_network_status(network_directory).is_running


def test_attached_network_stops_when_its_caller_is_killed(network_directory):
    code = "import sys, pathlib; from fedloom.network import start_network; "
    code += "start_network(pathlib.Path(sys.argv[1]), embedded=True, detach=False); "
    with subprocess.Popen([sys.executable, "-c", code + "input()", network_directory], stdin=subprocess.PIPE) as caller:
        wait_until(
            lambda: (network_directory / "network.json").exists() and get_network_status(network_directory).is_running
        )
        caller.kill()
    wait_until(lambda: not find_processes_in(network_directory))
    assert not get_network_status(network_directory).is_running


def test_network_stops_when_its_directory_is_deleted(network_directory):
    start_network(network_directory, embedded=True, detach=False)
    started_processes = find_processes_in(network_directory)
    shutil.rmtree(network_directory)
    wait_until(lambda: not any(process.is_running() for process in started_processes))
    assert not network_directory.exists()


@pytest.fixture(scope="module")
def configtxgen(needs_fabric):
    return require_fabric_binaries()["configtxgen"]


def test_failed_first_start_names_the_log_leaves_no_process_and_can_be_retried(
    configtxgen, network_directory, bin_directory
):
    write_executables(
        bin_directory, build_fake_fabric() | {"configtxgen": f'#!/bin/sh\nexec "{configtxgen}" "$@"'.encode()}
    )
    with pytest.raises(JobError, match=r"(?s)exited while the network was starting.*output\.log.*cannot"):
        start_network(network_directory)
    assert not find_processes_in(network_directory)
    assert list_jobs(start_network(network_directory, embedded=True, detach=False)) == []


def test_stopped_network_keeps_its_kind_and_ports_and_signals_no_unrelated_process(network_directory):
    with running(network_directory, embedded=True) as network:
        pass
    with pytest.raises(UserError, match=r"embedded kind, which cannot become fabric.*up --embedded"):
        start_network(network_directory)
    with socket.create_server(("127.0.0.1", network.ports[1])), pytest.raises(UserError, match=f"{network.ports[1]}"):
        start_network(network_directory, embedded=True)

    with subprocess.Popen([sys.executable, "-c", "input(); exit(7)"], stdin=subprocess.PIPE) as unrelated_process:
        (network_directory / "processes.json").write_text(
            json.dumps([{"name": "supervisor", "pid": unrelated_process.pid, "restarts": 0}])
        )
        assert not get_network_status(network_directory).is_running
        stop_network(network_directory)
        unrelated_process.communicate(b"\n")
    assert unrelated_process.returncode == 7


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("notes.txt", "neither an empty directory"),
        ("network.json.bak", "neither"),
        ("network.json", "does not describe"),
    ],
)
def test_directory_with_other_files_is_not_modified(network_directory, name, message):
    network_directory.mkdir()
    (network_directory / name).write_text("{}")
    with pytest.raises(UserError, match=message):
        start_network(network_directory, embedded=True)
    assert {path.name: path.read_text() for path in network_directory.iterdir()} == {name: "{}"}


def test_regular_file_is_rejected_as_network_directory(network_directory):
    network_directory.write_text("mine")
    for target in (network_directory, network_directory / "net"):
        with pytest.raises(UserError, match=r"[Uu]se (a new or empty|another) directory"):
            start_network(target, embedded=True)
    assert network_directory.read_text() == "mine"


@pytest.mark.parametrize("action", [stop_network, get_network_status, open_network])
def test_missing_network_is_a_user_error(network_directory, action):
    with pytest.raises(UserError, match="There is no network in"):
        action(network_directory)
    assert not network_directory.exists()
