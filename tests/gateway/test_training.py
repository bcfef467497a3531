"""The end-to-end path, from a proposal to a model and its audit, on both ledgers."""

import io
import zipfile

import pytest

from fedloom.audit import verify
from fedloom.tensors import weights
from tests.gateway.harness import ATTACK_SETTINGS, read_json, start_deployment, train_job
from tests.network.helpers import wait_until

AUDIT_TIMEOUT_SECONDS = 300
"""An audit reads every block, including those that all earlier tests wrote to the shared network."""


@pytest.fixture(scope="module", params=["embedded", "fabric"])
def finished_job(request, tmp_path_factory):
    if request.param == "embedded":
        yield request.getfixturevalue("servers"), request.getfixturevalue("trained_job")
    else:
        network, directory = request.getfixturevalue("fabric_network"), tmp_path_factory.mktemp("deployment")
        with start_deployment(network, directory) as (cluster, servers):
            yield servers, train_job(cluster, servers)


@pytest.mark.timeout(2 * AUDIT_TIMEOUT_SECONDS)
def test_a_job_goes_from_proposal_to_audited_model(finished_job, tmp_path):
    (server, _, other_server), job_name = finished_job
    assert (server.get_job(job_name)["ending"], server.get_job(job_name)["actions"]) == ("rounds", [])
    rounds = read_json(server.viewer.get(f"jobs/{job_name}/rounds"))["items"]
    progress = read_json(server.viewer.get(f"jobs/{job_name}/progress"))
    assert progress["attested"] == dict.fromkeys(("Org1", "Org2", "Org3"), ATTACK_SETTINGS["rounds"])
    assert [point["metrics"] for point in progress["curve"]] == [round_detail["metrics"] for round_detail in rounds]
    assert progress["scores"]["accuracy"] == rounds[-1]["metrics"]["accuracy"] > 0.5
    for round_detail in rounds:
        attacker = round_detail["rejected"][0]
        assert (attacker["seat"], attacker["by"]) == (0, "defence")
        assert attacker["layers"] and set(attacker["layers"]) <= set(progress["layers"])
    attacker, *others = read_json(server.viewer.get(f"jobs/{job_name}/nodes"))["items"]
    assert (attacker["name"], attacker["state"], attacker["rejected"]) == ("node-0", "suspect", 6)
    assert "healthy" in {node["state"] for node in others}
    pool = read_json(server.viewer.get(f"jobs/{job_name}/pool"))
    assert (pool["sealed"], [contribution["samples"] for contribution in pool["shares"]]) == (True, [5] * 6)

    attested = other_server.viewer.get(f"jobs/{job_name}/model", params={"form": "attested"}).content
    assert weights.compute_digest(attested) == rounds[-1]["model_sha256"]
    exported = other_server.viewer.get(f"jobs/{job_name}/model").content
    assert exported != attested == weights.to_bytes(weights.from_bytes(exported))

    assert other_server.post_action(job_name, "audit", 202)["state"] == "running"
    audit = wait_until(
        lambda: (state := read_json(other_server.viewer.get(f"jobs/{job_name}/audit")))["ended"] and state,
        interval_seconds=0.25,
        timeout_seconds=AUDIT_TIMEOUT_SECONDS,
    )
    assert (audit["state"], audit["audit"]["model"]) == ("passed", rounds[-1]["model_sha256"])
    report = other_server.viewer.get(f"jobs/{job_name}/audit/report")
    assert "<script>" not in report.text and report.headers["content-disposition"].startswith("attachment")
    zipfile.ZipFile(io.BytesIO(other_server.admin.get(f"jobs/{job_name}/audit/bundle").content)).extractall(tmp_path)
    assert verify(tmp_path).passed
    assert other_server.read_log(job_name) == [
        ("Ada", "approve", "done"),
        *[("Vic", "download model", "done")] * 2,
        ("Ada", "audit", "done"),
        ("Vic", "download report", "done"),
        ("Ada", "download bundle", "done"),
    ]
