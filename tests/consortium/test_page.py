"""Hospitals in network namespaces run docs/consortium.md. It is one test, because each step needs the previous ones."""

import json
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from fedloom.network import chaincode, processes
from scripts.hosts import Hosts
from tests.consortium.page import ROOT, copy_modified_chaincode, read_host_scripts, run_on_hosts, run_section
from tests.network.helpers import wait_until

FOUNDERS = ["Cleveland", "Hungary", "Zurich"]
HOSPITALS = {"Cleveland": "cleveland", "Hungary": "hungarian", "Zurich": "switzerland", "Basel": "switzerland"}
PROXY = "192.0.2.99"


def write_patients(path, hospital):
    """Write the UCI file of `hospital` to `path` if it is available, or else synthetic rows in its format."""
    data_file = Path(os.environ.get("FEDLOOM_TEST_DATA", ""), f"heart-disease/processed.{hospital}.data")
    if data_file.exists():
        return shutil.copy(data_file, path)
    generator, rows = random.Random(hospital), []
    for _ in range(150):
        is_ill = int(generator.random() < (0.9 if hospital == "switzerland" else 0.45))
        row = [generator.randint(30, 75), generator.randint(0, 1), 2 + 2 * is_ill, generator.randint(100, 180)]
        row += [generator.choice(["?", 240]), 0, 1, generator.randint(130, 170) - 30 * is_ill]
        rows.append([*row, is_ill, 1.5 * is_ill, "?", "?", "?", 2 * is_ill])
    return path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


@pytest.fixture
def hosts(needs_fabric, tmp_path, monkeypatch):
    if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("network namespaces need root, iproute2 and nftables")
    if subprocess.run(["unshare", "--net", "nft", "list", "ruleset"], capture_output=True).returncode:
        pytest.skip("this machine does not allow network namespaces with nftables")
    chaincode.build_binary()
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with ExitStack() as stack:
        hosts = Hosts(tmp_path, stack)
        for host_number, (name, hospital) in enumerate((HOSPITALS | {"LongBeach": "va"}).items(), 1):
            write_patients(hosts.add_host(name, f"192.0.2.{host_number}").directory / "patients.data", hospital)
        shutil.copy(ROOT / "jobs/heart-disease.toml", hosts["Cleveland"].directory / "job.toml")
        proxy = shlex.join([sys.executable, str(Path(__file__).with_name("proxy.py")), PROXY, "3128"])
        hosts.add_host("Proxy", PROXY, firewall=False).run_script(f"{proxy} > proxy.log 2>&1 &")
        hosts["LongBeach"].run_script(f"export HTTPS_PROXY=http://{PROXY}:3128")
        yield hosts


def open_firewalls(hosts, names):
    """Apply the rules that `fedloom doctor` prints. Long Beach can connect only through its proxy."""
    script = f"fedloom doctor home | sed -n 's/NODE_ADDRESS/{PROXY}/; /^  nft add/p' | sh -e"
    run_on_hosts(hosts, names, script)


def wait_for_state(host, expected_text):
    return wait_until(
        lambda: expected_text in (state := (host.directory / "home/steward/state.txt").read_text()) and state
    )


def list_rounds(host, job):
    return json.loads(host.run_script(f"fedloom jobs rounds {job} --json"))


def start_job(hosts, job, members, round_count):
    invitations = " ".join(f"--invite {name}=1" for name in members)
    hosts["Cleveland"].run_script(
        f"fedloom jobs propose job.toml --name {job} {invitations} --set rounds={round_count}"
    )
    run_on_hosts(hosts, members, f"fedloom jobs approve {job} --node ward")


def prepare_upgraded_release(directory):
    """Return a shell prefix that selects a Fedloom with a modified chaincode, and that chaincode's version.

    The binary is built here, because the namespaces cannot download Go modules.
    """
    version = chaincode.build_binary(copy_modified_chaincode(directory)).name
    for name in ("fedloom", "fabric-network"):
        (directory / name).symlink_to(ROOT / name)
    return f"PYTHONPATH={shlex.quote(str(directory))}:$PYTHONPATH ", version


def check_founding(hosts):
    run_section(hosts, "1.")
    assert len(set(run_section(hosts, "2.").values())) == 1
    assert "no answer" in hosts["Zurich"].run_script("fedloom doctor home", check=False)
    open_firewalls(hosts, FOUNDERS)
    assert all("Members: Cleveland, Hungary, Zurich." in output for output in run_section(hosts, "3.").values())
    run_section(hosts, "4.")
    keys = [{path.read_bytes() for path in host.directory.rglob("*key.pem")} for host in hosts.values()]
    assert sum(map(len, keys)) == len(set().union(*keys))


def check_training(hosts):
    run_section(hosts, "5.")
    assert len({(hosts[name].directory / "heart.safetensors").read_bytes() for name in FOUNDERS}) == 1
    assert max(record["metrics"].get("accuracy", 0) for record in list_rounds(hosts["Zurich"], "heart")[-3:]) > 0.7
    nodes = json.loads(hosts["Zurich"].run_script("fedloom jobs nodes heart --json"))
    assert len(nodes) == 4
    assert all(node["accepted"] > node["rejected"] + node["missed"] for node in nodes), nodes
    assert {"192.0.2.1:7050", "192.0.2.1:7052"} <= set((hosts["Proxy"].directory / "proxy.log").read_text().split())
    assert "FAULT" not in hosts["Hungary"].run_script("fedloom doctor home")


def check_upgrade_during_job(hosts, environment_prefix, version):
    cleveland, ((names, command),) = hosts["Cleveland"], read_host_scripts("Upgrade")
    start_job(hosts, "long", FOUNDERS, 100_000)
    wait_until(lambda: list_rounds(cleveland, "long"))
    run_on_hosts(hosts, names[:1], environment_prefix + command)
    assert f"in force: {version}" not in wait_for_state(cleveland, "Not approved by: Hungary, Zurich")
    run_on_hosts(hosts, names[1:], environment_prefix + command)
    for name in names:
        wait_for_state(hosts[name], f"in force: {version}.")
    previous_round_count = len(list_rounds(cleveland, "long"))
    wait_until(
        lambda: any(
            len(record["attested"]) == 3 for record in list_rounds(cleveland, "long")[previous_round_count + 1 :]
        )
    )
    run_on_hosts(hosts, names[:2], "fedloom jobs cancel long --reason enough")


def check_member_addition(hosts, environment_prefix):
    outputs = run_section(hosts, "Add")
    assert "1 more must sign" in outputs["Cleveland"]
    assert "Basel is a member" in outputs["Hungary"]
    wait_for_state(hosts["Zurich"], "Basel")
    wait_for_state(hosts["Cleveland"], "Basel")
    open_firewalls(hosts, HOSPITALS)
    hosts["Basel"].run_script(f"export {environment_prefix}")
    for names, script in read_host_scripts("3.") + read_host_scripts("4."):
        if "Zurich" in names:
            run_on_hosts(hosts, ["Basel"], script)
    start_job(hosts, "next", list(HOSPITALS), 3)
    hosts["Basel"].run_script("fedloom jobs wait next")
    assert json.loads(hosts["Zurich"].run_script("fedloom jobs nodes next --json"))[-1]["accepted"]
    wait_until(lambda: "Basel" in list_rounds(hosts["Zurich"], "next")[-1]["attested"])


def check_revocation_and_member_removal(hosts):
    run_section(hosts, "Renew")
    assert re.search(r"FAULT.*access denied", hosts["LongBeach"].run_script("fedloom doctor node", check=False))
    assert "no longer a member" in run_section(hosts, "Remove")["Zurich"]
    wait_for_state(hosts["Basel"], "Waiting")
    for name in FOUNDERS:
        wait_for_state(hosts[name], "Ready. Members: Cleveland, Hungary, Zurich.")
    error_output = hosts["Zurich"].run_script("fedloom consortium remove home Hungary --votes new.json", check=False)
    assert "needs 3 organisations" in error_output


def check_restart_and_audit(hosts):
    zurich = hosts["Zurich"]

    def find_restarted_peer():
        """Return peer1 once it runs again after Cleveland's revocation."""
        statuses = processes.list_processes(zurich.directory / "home")
        return next((each for each in statuses if each.name == "peer1" and each.pid and each.restart_count), None)

    peer = wait_until(find_restarted_peer)
    os.kill(peer.pid, signal.SIGKILL)
    wait_until(
        lambda: re.search(rf"peer1 +\d+  {peer.restart_count + 1}", zurich.run_script("fedloom org status home"))
    )
    zurich.run_script("fedloom org down home && fedloom org up home && fedloom org status home --wait")
    zurich.run_script("fedloom export next --identity home/users/admin --store home/store --out bundle")
    audit_output = zurich.run_script("fedloom audit bundle --roots home/roots.pem")
    # Basel was removed only after the job had ended, so all four organisations had a vote in every round.
    assert "Audit of job next: verified" in audit_output and "Status: Verified" in audit_output


@pytest.mark.skipif("FEDLOOM_TEST_HOSTS" not in os.environ, reason="it takes minutes (`make test-hosts`)")
@pytest.mark.timeout(1800)
def test_consortium_guide_works_from_key_generation_to_membership_changes(hosts, tmp_path):
    environment_prefix, version = prepare_upgraded_release(tmp_path / "release")
    check_founding(hosts)
    check_training(hosts)
    check_upgrade_during_job(hosts, environment_prefix, version)
    check_member_addition(hosts, environment_prefix)
    check_revocation_and_member_removal(hosts)
    check_restart_and_audit(hosts)
