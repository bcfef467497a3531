"""A local network's chaincode upgrades, and its Docker Compose file."""

import json
import shutil
import subprocess

import psutil
import pytest

from fedloom.ledger.profile import CHANNELS
from fedloom.network import chaincode_lifecycle, running, upgrade_network
from fedloom.network.admin_client import AdminClient
from fedloom.network.fabric_release import get_pinned_version
from fedloom.network.local_layout import Network
from tests.consortium.page import ROOT, copy_modified_chaincode
from tests.ledger.calls import propose_job
from tests.network.helpers import connect_client, get_process_ids, list_jobs


@pytest.mark.parametrize("kind", ["embedded", "fabric"])
def test_running_network_is_upgraded_and_resumes_on_the_bundled_chaincode(kind, request, tmp_path):
    if kind == "fabric":
        request.getfixturevalue("needs_fabric")

    def get_sequences_and_versions():
        with AdminClient(network.get_organisation_directory("Org3")) as admin:
            return {
                tuple(chaincode_lifecycle.get_committed_definition(admin, channel).values())[:2] for channel in CHANNELS
            }

    with running(tmp_path / "net", embedded=kind == "embedded") as network, connect_client(network) as client:
        (first_job, _), initial_pids = propose_job(client), get_process_ids(network.directory)
        version = upgrade_network(network.directory, copy_modified_chaincode(tmp_path))
        commands = [psutil.Process(pid).cmdline() for pid in get_process_ids(network.directory).values()]
        assert sorted([first_job, propose_job(client)[0]]) == list_jobs(network)
        if kind == "embedded":
            assert not psutil.pid_exists(initial_pids["Org1/chaincode0"])
            assert any(command[0].endswith(version) for command in commands)
            return
        assert get_sequences_and_versions() == {(2, version)}
    with running(network.directory):
        ((sequence, resumed_version),) = get_sequences_and_versions()
        assert (sequence, resumed_version != version, len(list_jobs(network))) == (3, True, 2)


def test_compose_runs_each_server_from_the_pinned_images(tmp_path):
    def is_available(command):
        return shutil.which(command[0]) and not subprocess.run([*command, "version"], capture_output=True).returncode

    compose = next(filter(is_available, (["docker", "compose"], ["docker-compose"])), None)
    if not compose:
        pytest.skip("Docker Compose is not installed")
    services = json.loads(subprocess.check_output([*compose, "config", "--format", "json"], cwd=ROOT))["services"]
    assert services.pop("fedloom")["command"] == ["network", "up", "--containers", "/net"]
    servers = [
        server for site in Network.from_ports(tmp_path, "fabric", range(1, 100)).sites for server in site.servers
    ]
    assert {service["command"][0]: service["image"] for service in services.values()} == {
        f"/net/{server.path}": f"hyperledger/fabric-{server.role}:{get_pinned_version()}" for server in servers
    }
