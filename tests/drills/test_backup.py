"""Restoring a network and a store from a backup."""

import shutil

import pytest
import tomli_w

import fedloom
from fedloom import network as networks
from fedloom.audit import export, read_roots, verify
from fedloom.metrics.results import Result
from scripts.drills import tiny_job
from scripts.drills.cluster import AGGREGATOR, create_cluster
from tests.doc_scripts import open_shell, read_shell_blocks


def run_documented_commands(commands, directory):
    with open_shell(directory) as run_script:
        run_script(commands.replace("network up", "network up --embedded"))


def interrupt_run(record):
    raise KeyboardInterrupt


def test_documented_backup_restores_an_unfinished_job_in_another_directory(tmp_path, request):
    backup_commands, restore_commands = read_shell_blocks("backup.md")
    job = tiny_job.build_job(rounds=6) | {"model": {"name": "mlp"}}
    old_directory, new_directory = tmp_path / "old", tmp_path / "new"
    networks.start_network(old_directory / "net", embedded=True, detach=False)
    request.addfinalizer(lambda: [networks.stop_network(directory) for directory in tmp_path.glob("*/net")])
    with pytest.raises(KeyboardInterrupt):
        fedloom.run(job, old_directory / "out", network=old_directory / "net", on_round=interrupt_run)

    run_documented_commands(backup_commands, old_directory)
    networks.stop_network(old_directory / "net")
    new_directory.mkdir()
    shutil.move(old_directory / "backup.tar.gz", new_directory)
    shutil.rmtree(old_directory)
    (new_directory / "job.toml").write_text(tomli_w.dumps(job))
    run_documented_commands(restore_commands, new_directory)

    expected = fedloom.simulate(job, tmp_path / "simulated", workers=1)
    assert Result.load(new_directory / "out").model_sha256 == expected.model_sha256


def test_stale_or_empty_store_is_refilled_and_suffices_for_an_audit(network, tmp_path):
    with create_cluster(network, tiny_job.build_job(rounds=5), tmp_path) as cluster:

        def restore_store(organisation, backup_directory=None):
            cluster.kill_services(organisation, AGGREGATOR)
            shutil.rmtree(cluster.get_job_directory(organisation))
            if backup_directory:
                shutil.copytree(backup_directory, cluster.get_job_directory(organisation))
            cluster.start_services(organisation, AGGREGATOR)

        def wait_until_store_is_complete(organisation):
            cluster.wait_until(lambda: cluster.open_blob_store(organisation).get_checkpoint(cluster.job_name) == 6)

        cluster.start_services()
        cluster.propose_job()
        cluster.wait_for_final_round(1)
        cluster.kill_services("Org1", AGGREGATOR)
        shutil.copytree(cluster.get_job_directory("Org1"), tmp_path / "backup")
        cluster.start_services("Org1", AGGREGATOR)
        for organisation in cluster.admins:
            wait_until_store_is_complete(organisation)
        cluster.wait_for_final_round(5)

        restore_store("Org1", tmp_path / "backup")
        restore_store("Org2")

        for organisation in ("Org1", "Org2"):
            wait_until_store_is_complete(organisation)
            export(cluster.admins[organisation], tmp_path / "audit", [cluster.open_blob_store(organisation)])
            audit = verify(tmp_path / "audit", roots=read_roots([network.directory]))
            assert (audit.failure, audit.recomputed) == (None, 5)
