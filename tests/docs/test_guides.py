"""A researcher, a member and an admin follow their guides."""

import csv
import re
from contextlib import ExitStack

import httpx
import pytest

import fedloom
from fedloom import network
from fedloom.common.errors import UserError
from fedloom.network import diagnostics, organisation_control
from fedloom_gateway.tokens import TokenStore
from tests.doc_scripts import open_shell, read_shell_blocks, send_files
from tests.network.helpers import find_processes_in, wait_until


def test_a_researcher_compares_defences_and_a_trial_equals_a_simulation(tmp_path):
    pytest.importorskip("ray")
    with open_shell(tmp_path) as run:
        simulated, *_, listed = map(run, read_shell_blocks("researcher.md"))
    backdoors = {
        name: int(percent) for name, percent in re.findall(r"^(\S+) .* backdoor (\d+)%$", listed, re.MULTILINE)
    }
    assert backdoors["none"] > 50 and backdoors["default"] < 10 and backdoors["mine:short_only"] < 10
    assert "rejected 0 (" in simulated and (tmp_path / "grid/report.html").is_file()
    simulation, trial = (fedloom.Result.load(tmp_path / name) for name in ("first", "grid/defence.name=default,seed=1"))
    assert [(r.model_sha256, r.accuracy) for r in simulation.rounds] == [
        (r.model_sha256, r.accuracy) for r in trial.rounds
    ]


def test_a_member_and_an_admin_train_audit_and_use_a_model(tmp_path):
    directories = {f"the {role}": tmp_path / f"the {role}'s directory" for role in ("member", "admin")}
    member, admin = directories.values()
    with ExitStack() as stack:
        terminals = {name: stack.enter_context(open_shell(directory)) for name, directory in directories.items()}
        stack.callback(lambda: [network.stop_network(path.parent) for path in admin.glob("net/network.json")])

        def run_guide_steps(role, *steps):
            printed = ""
            for script in (script for step in steps for script in read_shell_blocks(f"{role}.md", f"{step}.")):
                printed += terminals[f"the {role}"](script)
                send_files(script, directories[f"the {role}"], directories)
            return printed

        url = re.search(r"Open (\S+) and paste fedloom_", run_guide_steps("admin", 1))[1]
        httpx.get(url, timeout=120, trust_env=False).raise_for_status()  # The gateway may still be starting.
        fingerprint = re.search(r"fingerprint: (\S+)", run_guide_steps("member", 1, 2))[1]
        assert fingerprint in run_guide_steps("admin", 2)
        assert "ready for this job" in run_guide_steps("member", 3)
        printed = " ".join(run_guide_steps("admin", 3, 4).split())  # The commands wrap long lines.
        for words in ("can reveal the samples", "after 5 rounds", "Status: Verified"):
            assert words in printed
        assert "We enter no node" in terminals["the admin"]("(sign_in Org2 && fedloom jobs show trial)")
        wait_until(lambda: "auroc" in terminals["the admin"]("fedloom jobs rounds trial"))
        run_guide_steps("member", 4)
        assert_gateways_serve_hosted_model(network.open_network(admin / "net"), tmp_path / "out")
        run_guide_steps("admin", 5)
    assert not find_processes_in(admin / "net")
    with (member / "predictions.csv").open() as predicted, (member / "patients.csv").open() as known:
        pairs = zip(csv.DictReader(predicted), csv.DictReader(known), strict=True)
        assert sum(answer["prediction"] == row["outcome"] for answer, row in pairs) > 0.8 * 600
    assert "round 5: ward submitted" in (member / "node.log").read_text()


def assert_gateways_serve_hosted_model(running, output_directory):
    """Check a feature outside the guides here, because it needs running services, which are slow to start."""
    result = fedloom.run(
        {"rounds": 1, "data": {"clients": 3, "samples_per_client": 40}}, output_directory, network=running.directory
    )
    headers = {
        "Authorization": f"Bearer {TokenStore(running.directory / 'Org2/gateway').create_token('Ada', 'viewer', 1)[1]}"
    }
    with httpx.Client(base_url=running.get_gateway_url("Org2"), headers=headers, timeout=120, trust_env=False) as api:
        path = f"/api/jobs/{result.ledger_job}/model?form=attested"
        model = wait_until(lambda: (response := api.get(path)).is_success and response.content)
    assert model == (output_directory / "model.safetensors").read_bytes()
    assert result.ledger_job not in (running.directory / "Org2/aggregator/output.log").read_text()
    assert all(finding.ok for finding in diagnostics.run_diagnostics(running.directory)[0] if finding.topic != "disk")
    with pytest.raises(UserError, match="part of a local network"):
        organisation_control.stop_organisation(running.get_organisation_directory("Org1"))
