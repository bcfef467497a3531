"""The ledger mirror. These rounds are scripted with direct contract calls, so each case is deterministic."""

import json
import time
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.scripted_rounds import NODE, ScriptedParticipants
from fedloom.aggregation import AggregationReport
from fedloom.ledger.store.blob_store import MODELS
from fedloom.network import start_network, stop_network
from fedloom_gateway import history, mirror
from tests.gateway.harness import GatewayServer, read_json, write_config
from tests.ledger import calls
from tests.network.helpers import wait_until


@pytest.fixture
def scripted_job(server, embedded_network):
    with ExitStack() as stack:
        participants = ScriptedParticipants(embedded_network, job_name := server.propose_job(rounds=50), stack)
        participants.start_job()
        yield job_name, participants


def store_report(server, job_name, report):
    server.gateway.store.put_blob(job_name, MODELS, report.to_bytes())


def wait_for_round(server, job_name, round_number=1):
    return wait_until(
        lambda: (response := server.viewer.get(f"jobs/{job_name}/rounds/{round_number}")).is_success and response
    ).json()


def read_events(response):
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))


def test_late_metrics_dissent_and_report_update_a_cached_round(server, scripted_job):
    (job_name, participants), report = scripted_job, AggregationReport(round_number=1, rejected={1: "It is an outlier"})
    participants.commit_round(report, silent=[2], refused={0: "It holds NaN"})
    initial = wait_for_round(server, job_name)
    assert (initial["verdicts_read"], initial["metrics"], initial["missing"]) == (False, {}, [2])
    assert initial["rejected"] == [{"seat": 0, "by": "permit", "reason": "It holds NaN", "layers": []}]
    assert initial["one_sided_exclusions"] == {}

    participants.post_metrics(0, 1, {"correct": [1, 2, 3], "total": [4, 4, 4]})
    participants.post_metrics(1, 1, {"correct": [99], "total": [-1, 0]})
    participants.aggregators[2].attest_round(**participants.attestation | {"model_digest": "f" * 64})
    assert wait_until(lambda: wait_for_round(server, job_name)["dissenters"]) == ["Org3"]
    assert wait_for_round(server, job_name)["metrics"] == {"accuracy": 0.5}
    store_report(server, job_name, report)
    wait_until(lambda: wait_for_round(server, job_name)["verdicts_read"])

    progress = read_json(server.viewer.get(f"jobs/{job_name}/progress"))
    assert (progress["attested"], progress["dissented"]["Org3"]) == ({"Org1": 1, "Org2": 1, "Org3": 0}, 1)
    nodes = read_json(server.viewer.get(f"jobs/{job_name}/nodes"))["items"]
    assert [(n["state"], n["rejected"], n["missed"]) for n in nodes] == [("rejected", 1, 0)] * 2 + [("silent", 0, 1)]
    families = text_string_to_metric_families(server.viewer.get("metrics").text)
    assert {s.name: s.value for family in families for s in family.samples if s.labels.get("name") == job_name} == {
        "fedloom_final_rounds": 1,
        "fedloom_rejected_updates": 2,
        "fedloom_dissents": 1,
        "fedloom_model_score": 0.5,
    }


def test_whoever_reports_first_does_not_set_the_headline(server, scripted_job):
    job_name, participants = scripted_job
    participants.commit_round(AggregationReport(round_number=1))
    for organisation in range(3):
        participants.post_metrics(organisation, 1, {"correct": [50], "total": [100]})
    participants.commit_round(AggregationReport(round_number=2))
    participants.post_metrics(2, 2, {"correct": [100], "total": [100]})
    assert wait_until(lambda: wait_for_round(server, job_name, 2)["unconfirmed_metrics"]) == ["accuracy"]
    progress = read_json(server.viewer.get(f"jobs/{job_name}/progress"))
    assert (progress["scores"], progress["headline"]["round"]) == ({"accuracy": 0.5}, 1)


def test_a_new_gateway_reads_a_job_of_several_pages(server, scripted_job, embedded_network, tmp_path, monkeypatch):
    job_name, participants = scripted_job
    for round_number in range(1, 8):
        report = AggregationReport(round_number=round_number, accepted=(0, 1), rejected={2: "Odd"})
        store_report(server, job_name, report)
        participants.commit_round(report)
    participants.post_metrics(0, 5, {"correct": [1], "total": [4]})
    monkeypatch.setattr(history, "MAX_PAGE_SIZE", 3)
    with ExitStack() as stack:
        new_server = GatewayServer(
            write_config(embedded_network, "Org1", tmp_path, store=server.gateway.config.store), stack
        )
        rounds = read_json(new_server.viewer.get(f"jobs/{job_name}/rounds"))["items"]
        assert [(item["round"], item["accepted"]) for item in rounds] == [(n, [0, 1]) for n in range(1, 8)]
        curve = new_server.gateway.mirror.get_job(job_name).history.compute_curve(3)
        assert [(point.metrics, point.rejection_count) for point in curve] == [
            ({}, 3),
            ({"accuracy": 0.25}, 3),
            ({}, 1),
        ]


def test_a_new_gateway_publishes_events_before_it_has_loaded_every_job(server, monkeypatch):
    job_names = {server.propose_job() for _ in range(3)}
    gateway, published_by_job = server.gateway, {}
    new_mirror = mirror.LedgerMirror(gateway.client, gateway.store, gateway.mirror._cache)
    event = mirror.GatewayEvent(name="Audited", job_name="no-such-job")

    def load_slowly(job_name):
        if job_name in job_names:
            if not published_by_job:
                new_mirror.enqueue_event(event)
            published_by_job.setdefault(job_name, event in new_mirror.published_events[1])
            time.sleep(mirror._BACKGROUND_SLICE_SECONDS)
        return False

    monkeypatch.setattr(new_mirror, "_load_next_rounds", load_slowly)
    with new_mirror:
        assert job_names <= {job.contract.job_name for job in new_mirror.list_jobs()}
        wait_until(lambda: published_by_job.keys() == job_names)
    assert list(published_by_job.values())[-1]


def test_restarted_gateway_serves_cached_reports_while_its_store_is_down(
    server, trained_job, embedded_network, tmp_path
):
    pages = []
    for address in (server.gateway.config.store, server.url.removeprefix("http://")):  # The second is not a store.
        with ExitStack() as stack:
            new_server = GatewayServer(write_config(embedded_network, "Org1", tmp_path, store=address), stack)
            pages.append(read_json(new_server.viewer.get(f"jobs/{trained_job}/rounds")))
            status = new_server.viewer.get(f"jobs/{trained_job}/model").status_code
    assert pages[0] == pages[1] and pages[0]["items"][0]["rejected"][0]["layers"]
    assert status == 503


def test_events_arrive_in_order_after_reads_reflect_them(servers):
    server, other_server, _ = servers
    job_name = other_server.propose_job()
    with server.viewer.stream("GET", "events", params={"job": job_name}) as response:
        events = (event for event in read_events(response) if event["name"] not in ("Propose", "Loaded"))
        assert next(events)["name"] == "Connected"
        other_server.post_action(other_server.propose_job(), "decline", reason="Another job")
        other_server.post_action(job_name, "approve", nodes=[])
        other_server.post_action(job_name, "start")
        assert [next(events), next(events)] == [
            {"name": n, "job": job_name, "round": 0} for n in ("Approve", "VoteStart")
        ]
        assert server.get_job(job_name)["organisations"][1]["votes_to_start"]


def test_the_end_of_an_audit_is_an_event(server, trained_job):
    with server.viewer.stream("GET", "events", params={"job": trained_job}) as response:
        events = (event["name"] for event in read_events(response))
        assert next(events) == "Connected"
        server.post_action(trained_job, "audit", 202)
        assert "passed" in (server.gateway.audits.get_state(trained_job).state for name in events if name == "Audited")


def test_revoking_a_token_ends_its_stream(server):
    token, secret = server.gateway.tokens.create_token("Eve", "viewer", 1)
    with server.create_client(secret).stream("GET", "events", params={"job": "none"}) as response:
        events = read_events(response)
        assert next(events)["name"] == "Connected"
        server.gateway.tokens.revoke_tokens(token.id)
        assert list(events) == []


def test_gateway_recovers_from_a_ledger_outage(server, tmp_path):
    network = start_network(tmp_path / "network", embedded=True, detach=False)
    with ExitStack() as stack:
        stack.callback(stop_network, network.directory)
        config_path = write_config(network, "Org1", tmp_path, store=server.url.removeprefix("http://"))
        running_server = GatewayServer(config_path, stack)
        job_name, _ = calls.propose_job(running_server.gateway.client)
        running_server.get_job(job_name)
        stop_network(network.directory)
        restarted_server = GatewayServer(config_path, stack)
        for instance in (running_server, restarted_server):
            wait_until(lambda instance=instance: instance.anonymous.get("health").status_code == 503)
        assert running_server.get_job(job_name)["phase"] == "proposed"
        error = running_server.post_action(job_name, "cancel", 503, reason="During the outage")
        assert "not available" in error["detail"]

        start_network(network.directory, embedded=True, detach=False)
        wait_until(lambda: restarted_server.anonymous.get("health").json() == {"ledger": True, "store": False})
        assert [job["name"] for job in read_json(restarted_server.viewer.get("jobs"))["items"]] == [job_name]
        restarted_server.post_action(job_name, "cancel", reason="After the restart")
        cancel_reason = wait_until(lambda: running_server.get_job(job_name)["organisations"][0]["votes_to_cancel"])
        assert cancel_reason == "After the restart"
        assert [outcome for *_, outcome in restarted_server.read_log(job_name)] == ["unknown", "done"]


def test_a_stalled_secret_shared_round_names_the_pending_organisations(server, embedded_network):
    def get_status_message():
        return server.gateway.mirror.get_job(job_name).refresh_snapshot().detail.status_message

    with ExitStack() as stack:
        participants = ScriptedParticipants(
            embedded_network, job_name := server.propose_job(privacy={"mode": "secret-shared"}), stack
        )
        for admin in participants.admins:
            admin.approve_job([NODE])
        participants.admins[0].start_job()
        assert get_status_message() == "The job is waiting for Org1, Org2, Org3 to open it."
        for aggregator in participants.aggregators[:2]:
            aggregator.reveal_value(0, [], closed_by=[], step="key", value="1" * 64)
        assert (
            get_status_message() == "Round 0 is waiting for Org3 to open the key. A secret-shared job needs all three."
        )


def test_request_metrics_are_labelled_with_the_operation_id(server):
    server.viewer.get("me")
    server.anonymous.get(f"{server.url}/main.js")
    families = text_string_to_metric_families(server.viewer.get("metrics").text)
    route_labels = {sample.labels.get("route") for family in families for sample in family.samples}
    paths = read_json(server.viewer.get("openapi.json"))["paths"]
    operation_ids = {operation["operationId"] for methods in paths.values() for operation in methods.values()}
    assert {"me", "other"} <= route_labels <= operation_ids | {"other", None}
