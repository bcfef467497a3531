"""What an admin sees before approving a job, and what the gateway, `check` and the aggregators refuse."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import tomli_w

from fedloom.common.errors import UserError
from fedloom.ledger.client import Watermark
from fedloom.ledger.contract import Contract
from fedloom.ledger.store.blob_store import MODELS
from fedloom.project.preflight import check_job
from fedloom.protocol.proposal_builder import build_job_spec
from fedloom.service.config import AggregatorConfig, load_config
from fedloom.tensors import weights
from scripts.drills import tiny_job
from scripts.drills.cluster import AGGREGATOR, create_cluster
from tests.gateway.harness import GatewayServer, generate_name, write_config
from tests.gateway.test_commands import run_jobs_command

NODE_COUNTS = {"Org1": 2, "Org2": 2, "Org3": 2}
LINEAR_JOB = {"data": {"clients": 6}, "model": {"name": "linear"}}
TABLE = {
    "label": {"column": "outcome", "categories": ["well", "ill"]},
    "features": {"age": {"range": [0, 120]}, "hiv\x1b[2K\u202e": {"categories": ["no", "yes"]}},
}


@pytest.fixture(scope="module")
def deployment(network, tmp_path_factory):
    """Three organisations' gateways and aggregators, and the configuration of a node of Org2."""
    directory = tmp_path_factory.mktemp("approval")
    job = tiny_job.build_job(rounds=1) | {"model": {"name": "linear"}}
    with create_cluster(network, job, directory) as cluster, ExitStack() as stack:
        cluster.start_services(None, AGGREGATOR)
        servers, watermark = [], Watermark()
        for name in network.organisations:
            store = load_config(AggregatorConfig, cluster.list_services(name, AGGREGATOR)[0].config).listen
            servers.append(
                GatewayServer(write_config(network, name, directory / name / "gateway", store=store), stack, watermark)
            )
        cluster.wait_until(lambda: all(store.is_reachable() for store in cluster.stores.values()))
        node = {"identity": str(network.identity("Org2", "node", "node-2")), "datasets": {}}
        node_config = directory / "node.toml"
        node_config.write_text(tomli_w.dumps({"store": servers[1].gateway.config.store, "nodes": [node]}))
        yield SimpleNamespace(cluster=cluster, servers=servers, node_config=node_config)


def propose_directly(deployment, settings=LINEAR_JOB, *, change_weights=None, spec=None, name=None, **fields):
    """Write a proposal straight to the ledger as Org1, with `spec` and `fields` replacing keys of an honest one."""
    cluster, name = deployment.cluster, name or generate_name()
    job_spec, model = build_job_spec(settings, {})
    if change_weights:
        model = weights.to_bytes({key: change_weights(tensor) for key, tensor in weights.from_bytes(model).items()})
    proposal = job_spec.to_proposal(name, "", weights.compute_digest(model), NODE_COUNTS).model_dump()
    proposal["settings"] = json.dumps(json.loads(proposal["settings"]) | (spec or {}))
    Contract(deployment.servers[0].gateway.client, name).submit_raw("Propose", proposal | fields)
    if change_weights:
        cluster.call_with_retry(cluster.stores["Org1"].put_blob, name, MODELS, model)
    return name


def run_check(deployment, job_name):
    """Return the lines of `fedloom check` for a node without data, and the error that ends it."""
    lines = []
    with pytest.raises(UserError) as error:
        lines.extend(check_job(deployment.node_config, job_name))
    return " ".join(" ".join(lines).split()), str(error.value)


def show_job(deployment, job_name):
    return " ".join(run_jobs_command(deployment.servers[1], "show", job_name).split())


def add_backdoor(tensor):
    return tensor + np.float32(1e-3) * (np.arange(tensor.size).reshape(tensor.shape) == 0)


def test_show_and_check_print_the_columns_and_the_settings(deployment):
    settings = LINEAR_JOB | {
        "data": {"dataset": "table", "clients": 6, "table": TABLE},
        "train": {"batch_size": 1, "steps": 1},
        "federation": {"min_updates": 1, "deadline": 0.001},
    }
    name = propose_directly(deployment, settings, spec={"start": "uploaded"})
    for output in (show_job(deployment, name), run_check(deployment, name)[0]):
        for text in (
            "label 'outcome' one of ['well', 'ill']",
            "feature 'age' number, scaled from the range 0 to 120",
            r"feature 'hiv\x1b[2K\u202e' one of ['no', 'yes']",
            "steps = 1, batch_size = 1",
            "min_updates = 1, deadline = 0.001",
            "our aggregator waits for its own min_deadline",
            "Warning: The job starts from an uploaded checkpoint",
            "An update can reveal the samples that it was trained on",
        ):
            assert text in output
        assert output.isprintable() and "No sample leaves" not in output


def test_show_and_check_follow_the_nodes_that_organisations_enter(deployment):
    (org1, _, org3), name = deployment.servers, propose_directly(deployment)
    assert "Warning" not in show_job(deployment, name)
    org1.post_action(name, "approve", nodes=["node-0", "node-1"])
    org3.post_action(name, "decline", reason="No consent")
    deployment.cluster.wait_until(lambda: "declined" in show_job(deployment, name))
    for output in (show_job(deployment, name), run_check(deployment, name)[0]):
        assert "Org1 enters half of the nodes or more (2 of 4)" in output
        assert "no independent majority: it has 2 of its 3 organisations left" in output


def test_the_old_rules_cannot_be_approved(deployment):
    server, name = deployment.servers[1], propose_directly(deployment, rules=1)
    assert "approve" not in server.get_job(name)["actions"]
    refusal = server.post_action(name, "approve", 409, nodes=[])["detail"]
    assert "rules version 1" in refusal and "propose it again" in refusal
    assert refusal in show_job(deployment, name) and refusal == run_check(deployment, name)[1]
    assert server.post_action(name, "decline", reason="Old rules")["unapprovable"] == ""


@pytest.mark.parametrize(
    ("spec", "fields", "message"),
    [
        ({"start": None}, {}, "start is missing"),
        ({"clients": 1}, {"min_updates": 1}, "clients is 1, but the job invites 6"),
    ],
)
def test_a_spec_that_hides_its_start_or_its_round_size_cannot_be_approved(deployment, spec, fields, message):
    name = propose_directly(deployment, spec=spec, **fields)
    assert message in deployment.servers[1].post_action(name, "approve", 409, nodes=[])["detail"]


def test_a_job_that_is_padded_with_an_unknown_organisation_cannot_be_approved(deployment):
    invitations = [{"name": name, "nodes": 2} for name in ("Org1", "Org2", "Ghost")]
    name = propose_directly(deployment, organisations=invitations)
    assert "invites Ghost" in deployment.servers[1].post_action(name, "approve", 409, nodes=[])["detail"]


def test_an_approval_can_name_the_proposal_that_was_read(deployment):
    server, name = deployment.servers[1], propose_directly(deployment)
    digest = server.get_job(name)["asks"]["digest"]
    other_digest = server.get_job(propose_directly(deployment))["asks"]["digest"]
    assert digest in show_job(deployment, name)
    with pytest.raises(UserError, match="another digest"):
        run_jobs_command(server, "approve", name, "--no-nodes", "--digest", other_digest)
    assert "approved" in run_jobs_command(server, "approve", name, "--no-nodes", "--digest", digest)


def test_a_start_that_differs_in_its_last_bits_is_approved(deployment):
    name = propose_directly(deployment, change_weights=lambda tensor: np.nextafter(tensor, np.float32(1)))
    assert "The starting model is the one that the job's seed gives" in run_check(deployment, name)[0]
    deployment.servers[1].post_action(name, "approve", nodes=[])


def test_a_false_seeded_start_is_neither_approved_nor_attested(deployment):
    cluster, message = deployment.cluster, "not the one that the seed gives: fc."
    name = propose_directly(deployment, change_weights=add_backdoor, name=cluster.job_name)
    assert message in deployment.servers[1].post_action(name, "approve", 409, nodes=[])["detail"]

    for organisation, admin in cluster.admins.items():  # As gateways that lack the model's code would.
        cluster.call_with_retry(admin.approve_job, [f"node-{index}" for index in cluster.client_indices[organisation]])
    cluster.wait_until(
        lambda: (
            all(message in cluster.read_log(name, AGGREGATOR) for name in cluster.admins)
            or cluster.ledger.get_round(0).attestations
        )
    )
    assert not cluster.ledger.get_round(0).attestations
    cluster.cancel_job()


def test_check_refuses_a_false_seeded_start(deployment):
    assert (
        "could hold a backdoor" in run_check(deployment, propose_directly(deployment, change_weights=add_backdoor))[1]
    )
