import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedloom.ledger.contract import Contract
from fedloom.tensors import weights
from tests.gateway.harness import DEFAULT_SETTINGS, generate_name, read_json
from tests.network.helpers import wait_until

NODE_COUNTS = {"Org1": 1, "Org2": 1, "Org3": 1}


def build_proposal_body(**changes):
    return {"name": generate_name(), "nodes": NODE_COUNTS, "settings": DEFAULT_SETTINGS} | changes


def forge_proposal(server, **changes):
    """Submit a modified proposal directly to the ledger, as a dishonest organisation could."""
    original = Contract(server.gateway.client, server.propose_job()).get_job().proposal.model_dump()
    forged = original | {"job": generate_name()} | {key: change(original) for key, change in changes.items()}
    Contract(server.gateway.client, forged["job"]).submit_raw("Propose", forged)
    return forged["job"]


def test_repeated_proposal_creates_one_job(server):
    body = build_proposal_body()
    with ThreadPoolExecutor(3) as executor:
        statuses = list(executor.map(lambda _: server.admin.post("jobs", json=body).status_code, range(3)))
    assert 201 in statuses and set(statuses) <= {200, 201}
    assert read_json(server.admin.post("jobs", json=body))["name"] == body["name"]
    assert server.read_log(body["name"])[-1] == ("Ada", "propose", "repeated")


def test_different_proposal_with_an_existing_name_is_a_conflict(servers):
    body = build_proposal_body(name=servers[0].propose_job())
    read_json(servers[0].admin.post("jobs", json=body | {"settings": DEFAULT_SETTINGS | {"rounds": 4}}), 409)
    read_json(servers[1].admin.post("jobs", json=body), 409)
    assert (servers[1].get_job(body["name"])["proposer"], servers[1].get_job(body["name"])["rounds"]) == ("Org1", 3)


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"name": "<script>"}, "name"),
        ({"name": ".."}, "job"),
        ({"nodes": {"Org1": 1, "Ogr2": 1}}, "no organisation 'Ogr2'"),
        ({"nodes": {"Org2": 1}}, "invites its proposer"),
        ({"settings": {"round": 3}}, "Did you mean rounds?"),
        ({"settings": {"data": 3}}, "data"),
        ({"settings": {"model": {"name": "os:getcwd"}}}, "`models`"),
        ({"settings": {"model": {"start": "gateway.toml"}}}, "checkpoint"),
        ({"settings": {"defence": {"name": "flame"}}}, "flame"),
        ({"checkpoint": "0" * 64}, "Upload it first"),
    ],
)
def test_invalid_proposal_is_refused_before_submission(server, changes, expected_message):
    body = build_proposal_body(**changes)
    assert expected_message in read_json(server.admin.post("jobs", json=body), 422)["detail"]
    assert body["name"] not in [job.contract.job_name for job in server.gateway.mirror.list_jobs()]


def test_a_job_can_start_from_an_uploaded_checkpoint(server, trained_job):
    model = server.viewer.get(f"jobs/{trained_job}/model", params={"form": "attested", "round": 2}).content
    read_json(server.admin.put(f"checkpoints/{'0' * 64}", content=model), 422)
    assert server.admin.put(f"checkpoints/{weights.compute_digest(model)}", content=model).status_code == 204
    job_name = read_json(
        server.admin.post("jobs", json=build_proposal_body(checkpoint=weights.compute_digest(model))), 201
    )["name"]
    assert Contract(server.gateway.client, job_name).get_job().proposal.model_digest == weights.compute_digest(model)


@pytest.mark.parametrize(
    ("pool", "labels_leave", "expected_text"),
    [
        ({"labels": True}, False, "give no samples to a pool"),
        ({"alpha": 0.0001}, False, "0.01% of its samples to a pool that every member can read, without their labels"),
        ({"alpha": 0.2, "labels": True}, True, "20% of its samples to a pool that every member can read, with their"),
    ],
)
def test_requirements_state_which_samples_and_labels_are_shared(servers, pool, labels_leave, expected_text):
    requirements = servers[1].get_job(servers[0].propose_job(node_count=2, pool=pool))["asks"]
    assert (requirements["alpha"], requirements["nodes"]) == (pool.get("alpha", 0), 2)
    assert requirements["labels_leave"] == labels_leave
    assert expected_text in requirements["in_words"][0]


@pytest.mark.parametrize(("defence_name", "expected_text"), [("none", "No defence filters"), ("fld", "“fld” filters")])
def test_requirements_state_whether_a_defence_filters_updates(server, defence_name, expected_text):
    assert expected_text in server.get_job(server.propose_job(defence={"name": defence_name}))["asks"]["in_words"][3]


def test_requirements_state_the_privacy_mode_and_budget(server):
    plaintext = server.get_job(server.propose_job())["asks"]["in_words"]
    privacy = {"mode": "secret-shared", "budget": {"epsilon": 2.0}}
    secret_shared = server.get_job(server.propose_job(privacy=privacy))["asks"]["in_words"]
    assert "whole updates" in plaintext[2] and "secret shares" in secret_shared[2] and "ε = 2" in secret_shared[-1]


@pytest.mark.parametrize(
    "changes",
    [
        {"settings": lambda original: "not JSON"},
        {"settings": lambda original: "[" * 30_000},
        {"settings": lambda original: json.dumps(json.loads(original["settings"]) | {"\ud800": 1})},
        {"pool": lambda original: original["pool"] | {"enabled": True}},
        {"rules": lambda original: 99},
    ],
)
def test_job_with_unreadable_job_spec_can_be_declined_but_not_approved(servers, changes):
    other_server, job_name = servers[1], forge_proposal(servers[0], **changes)
    job = other_server.get_job(job_name)
    assert job["asks"] is None and "approve" not in job["actions"]
    assert other_server.post_action(job_name, "approve", 409, nodes=[])["detail"] == job["unreadable"] != ""
    assert (
        other_server.post_action(job_name, "decline", reason="Unreadable")["organisations"][1]["answer"] == "declined"
    )


def test_response_to_a_proposal_may_be_repeated_but_not_changed(server):
    job_name = server.propose_job()
    assert "no valid certificate for nod-0" in server.post_action(job_name, "approve", 422, nodes=["nod-0"])["detail"]
    assert "number of nodes" in server.post_action(job_name, "approve", 422, nodes=["node-0", "node-1"])["detail"]
    server.post_action(job_name, "approve", nodes=["node-0"])
    server.post_action(job_name, "approve", nodes=["node-0"])
    server.post_action(job_name, "approve", 409, nodes=["node-1"])
    server.post_action(job_name, "decline", 409, reason="Second thoughts")
    assert server.get_job(job_name)["organisations"][0]["nodes"] == ["node-0"]
    outcomes = [outcome for *_, outcome in server.read_log(job_name)[1:]]
    assert outcomes == ["failed", "failed", "done", "repeated", "failed", "failed"]


def test_quorum_starts_a_job_and_a_departure_abandons_it(servers):
    (org1, org2, org3), job_name = servers, servers[0].propose_job()
    org3.post_action(job_name, "decline", reason="No consent")
    org1.post_action(job_name, "start", 409)
    for server, node in ((org1, "node-0"), (org2, "node-2")):
        assert "approval of" in server.post_action(job_name, "approve", nodes=[node])["waiting"]
        job = server.post_action(job_name, "start")
    assert (job["phase"], job["organisations"][2]["reason"]) == ("ready", "No consent")
    Contract(org1.gateway.client, job_name).start_job()
    wait_until(lambda: org2.get_job(job_name)["actions"] == ["cancel", "leave"])
    org3.post_action(job_name, "audit", 409)
    assert org2.post_action(job_name, "leave", reason="Enough")["ending"] == "abandoned"
    assert [node["state"] for node in read_json(org2.viewer.get(f"jobs/{job_name}/nodes"))["items"]] == ["new", "left"]


def test_cancelling_takes_a_quorum(servers):
    job_name = servers[0].propose_job()
    assert servers[0].post_action(job_name, "cancel", reason="A slip")["phase"] == "proposed"
    assert servers[2].post_action(job_name, "cancel", reason="Agreed")["ending"] == "cancelled"
    assert "ended" in servers[1].post_action(job_name, "approve", 409, nodes=[])["detail"]
    assert servers[2].read_log(job_name) == [("Ada", "cancel", "done")]


def test_missing_resource_is_a_404(server):
    job_name = server.propose_job()
    assert read_json(server.viewer.get("jobs/nothing"), 404)["detail"]
    for resource in ("model", "pool", "rounds/1", "audit/report"):
        assert read_json(server.viewer.get(f"jobs/{job_name}/{resource}"), 404)["detail"]


def test_lists_are_paged(server, trained_job):
    for _ in range(3):
        server.propose_job()
    for path in ("jobs", "log", "certificates", f"jobs/{trained_job}/rounds", f"jobs/{trained_job}/nodes"):
        full_page, second_page = (
            read_json(server.admin.get(path, params=params)) for params in ({}, {"offset": 1, "limit": 1})
        )
        assert second_page == full_page | {"items": full_page["items"][1:2]} and second_page["items"]
        assert read_json(server.admin.get(path, params={"offset": 10**6}))["items"] == []
        read_json(server.admin.get(path, params={"limit": 101}), 422)


def test_bodies_are_bounded_whether_or_not_they_state_their_length(server):
    body = json.dumps(build_proposal_body(settings={"purpose": "x" * 300_000})).encode()
    for content in (body, iter([body])):
        assert (
            server.admin.post("jobs", content=content, headers={"content-type": "application/json"}).status_code == 413
        )
