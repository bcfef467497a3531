"""A production node or aggregator loads no attack code, and its `attack` key still works for experiments."""

import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

from fedloom.ledger.store.exact_counts import read_exact_counts
from fedloom.training.client import TrainingClient
from scripts.drills.cluster import AGGREGATOR, NODES, create_cluster
from tests.core.synthetic_rounds import make_job

JOB = {
    "rounds": 1,
    "device": "cpu",
    "data": {"clients": 3, "samples_per_client": 40, "test_samples": 60},
    "model": {"name": "linear"},
    "pool": {"alpha": 0.2, "labels": True, "difficulty": 1},
}
ATTACK = {"name": "inflated-count", "clients": [0]}
COMMAND_BY_PACKAGE = {NODES: "node", AGGREGATOR: "aggregator"}

IMPORT_ALL_MODULES = """
import importlib, importlib.util, pkgutil, sys

for package in map(importlib.import_module, sys.argv[1:]):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        needs_opacus = ".dp." in module.name and not importlib.util.find_spec("opacus")
        if not module.name.endswith(".__main__") and not needs_opacus:
            importlib.import_module(module.name)
print(*sys.modules)
"""


@contextmanager
def run_with_cli(service):
    """Run `service` with its `fedloom` command, and log every module that it imports."""
    command = [sys.executable, "-v", "-m", "fedloom_cli", COMMAND_BY_PACKAGE[service.package], service.config]
    with service.log_file.open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            yield
        finally:
            process.kill()


def run_round(network, job, directory):
    """Run Org1's services with the CLI. Return round 1, Org1's exact counts, and the modules that they imported."""
    with create_cluster(network, job, directory) as cluster:
        (node,), (aggregator,) = (cluster.list_services("Org1", package) for package in (NODES, AGGREGATOR))
        with run_with_cli(node), run_with_cli(aggregator):
            cluster.start_services("Org2")
            cluster.start_services("Org3")
            cluster.propose_job()
            cluster.wait_until(lambda: "Org1" in cluster.ledger.get_final_round(1).metrics)
            counts = read_exact_counts(cluster.stores["Org1"], cluster.job_name, cluster.ledger.get_round(1), "Org1")
        logs = node.log_file.read_text() + aggregator.log_file.read_text()
        return cluster.wait_for_final_round(1), counts, set(re.findall(r"import '([\w.]+)'", logs))


def test_no_production_module_imports_an_experiment_module():
    packages = [NODES, AGGREGATOR, "fedloom.service", "fedloom.training", "fedloom.data"]
    command = [sys.executable, "-c", IMPORT_ALL_MODULES, *packages]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "fedloom.training.client" in modules
    assert not [name for name in modules if name.startswith("fedloom.experiments")]


def test_running_services_load_no_experiment_module(embedded_network, tmp_path):
    round_record, _, modules = run_round(embedded_network, JOB, tmp_path)
    assert round_record.permitted == [0, 1, 2]
    assert {"fedloom.training.client", "fedloom.training.evaluation"} <= modules
    assert not [name for name in modules if name.startswith("fedloom.experiments")]


def test_the_attack_key_makes_a_node_attack_and_an_aggregator_measure_it(embedded_network, tmp_path):
    round_record, counts, modules = run_round(embedded_network, JOB | {"attack": ATTACK}, tmp_path)
    sample_counts = {submission.client_index: submission.sample_count for submission in round_record.submissions}
    assert sample_counts[0] == make_job().federation.max_samples > sample_counts[1]
    assert counts["backdoor"][1] > 0
    assert "fedloom.experiments.attacks.inflated_count" in modules


@pytest.mark.parametrize("package", [NODES, AGGREGATOR])
def test_a_service_without_an_adversary_factory_rejects_the_attack_key(embedded_network, tmp_path, package):
    with create_cluster(embedded_network, JOB | {"attack": ATTACK}, tmp_path) as cluster:
        (service,) = cluster.list_services("Org1", package)
        command = [sys.executable, "-m", package, service.config]
        process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert process.returncode == 2 and "loads no attack code" in process.stderr


def test_a_training_client_does_not_silently_ignore_an_attack():
    with pytest.raises(ValueError, match="adversary is None"):
        TrainingClient(make_job(attack=ATTACK), torch_model=None, pool=None)
