"""The configuration files of nodes and aggregators."""

import re
import tomllib
from pathlib import Path

import pytest
import tomli_w

from fedloom.common.errors import UserError
from fedloom.service.config import AggregatorConfig, EvaluationSources, NodeConfig, NodeEntry, load_config
from fedloom_aggregator import service as aggregator_service
from fedloom_node import service as node_service
from scripts.drills import tiny_job
from scripts.drills.cluster import AGGREGATOR, NODES

DOCS_PAGE = (Path(__file__).parents[2] / "docs/services.md").read_text()
EXAMPLES = dict(zip(("node", "aggregator"), re.findall(r"```toml\n(.*?)```", DOCS_PAGE, re.DOTALL), strict=True))


def test_documented_examples_load_with_relative_paths_and_no_pool_contribution(tmp_path):
    for name, text in EXAMPLES.items():
        (tmp_path / name).write_text(text)

    (node,) = load_config(NodeConfig, tmp_path / "node").nodes
    assert (node.identity, node.max_alpha) == (tmp_path / "users/ward-3", 0)
    assert load_config(AggregatorConfig, tmp_path / "aggregator").store_directory == tmp_path / "store"


@pytest.mark.parametrize("config_type", [NodeConfig, NodeEntry, AggregatorConfig, EvaluationSources])
def test_every_key_is_documented(config_type):
    keys = [field.alias or name for name, field in config_type.model_fields.items()]
    assert [key for key in keys if not re.search(rf"[`.]{key}[`.]", DOCS_PAGE)] == []


@pytest.mark.parametrize(("name", "service"), [("node", node_service), ("aggregator", aggregator_service)])
def test_attack_without_an_adversary_factory_is_a_user_error(name, service, tmp_path):
    (tmp_path / "config.toml").write_text(EXAMPLES[name] + "\n[attack]\nclients = [0]\n")

    with pytest.raises(UserError, match="attack is set"):
        service.run_service(tmp_path / "config.toml")


def test_missing_model_suspends_the_job_and_stops_the_node_only_if_jobs_is_set(embedded_network, cluster_factory):
    cluster = cluster_factory(embedded_network, tiny_job.build_job())
    for organisation, removed_keys in (("Org1", {"models", "jobs"}), ("Org2", {"models"})):
        for service in cluster.list_services(organisation, NODES):
            config = tomllib.loads(service.config.read_text())
            service.config.write_text(tomli_w.dumps({key: config[key] for key in config.keys() - removed_keys}))
    cluster.start_services(None, AGGREGATOR)
    cluster.start_services("Org1", NODES)
    cluster.propose_job()

    cluster.wait_until(lambda: f"Job {cluster.job_name} is suspended" in cluster.read_log("Org1", NODES))
    cluster.start_services("Org2", NODES)
    with pytest.raises(ChildProcessError, match=r"Org2.*Add it under `models`"):
        cluster.wait_for_final_round(1)
    assert "Traceback" not in cluster.read_log("Org1", NODES) + cluster.read_log("Org2", NODES)
    cluster.kill_services("Org2", NODES)
    cluster.cancel_job()
