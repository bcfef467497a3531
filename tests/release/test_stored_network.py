"""The release's embedded network starts, serves its finished job, and finishes its interrupted ones."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

import fedloom
from fedloom.audit import read_roots, verify
from fedloom.network import running
from tests.release import adapter, golden
from tests.release.command import run_fedloom
from tests.release.scenarios import NETWORK_JOBS

EXPECTED = golden.load_expected("network")


def reassign_ports(network_directory: Path, first_port: int) -> None:
    """Shift every port in the network's configuration files, so that the lowest is `first_port`."""
    offset = first_port - json.loads((network_directory / "network.json").read_bytes())["sites"][0]["port"]
    for path in (*network_directory.rglob("*.json"), *network_directory.rglob("*.toml")):
        text = re.sub(r'(127\.0\.0\.1:|"port": )(\d+)', lambda m: f"{m[1]}{int(m[2]) + offset}", path.read_text())
        path.write_text(text)


@pytest.fixture(scope="module")
def stored_directory(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """The extracted fixture, with its network running."""
    directory = golden.extract_fixture("network", tmp_path_factory.mktemp("network"))
    with adapter.reserve_ports() as free_ports:
        reassign_ports(directory / "network", free_ports[0])
        with running(directory / "network", embedded=True):
            yield directory


def resume_job(stored_directory: Path, name: str) -> fedloom.Result:
    """Finish a stored job, and require that it keeps its name on the ledger and passes the audit."""
    output_directory, network_directory = stored_directory / name, stored_directory / "network"
    ledger_job = json.loads((output_directory / "result.json").read_bytes())["ledger_job"]
    result = fedloom.run(NETWORK_JOBS[name], output_directory, network=network_directory)
    audit = verify(output_directory / "audit", roots=read_roots([network_directory]))
    assert (audit.failure, audit.job, audit.recomputed) == (None, ledger_job, NETWORK_JOBS[name]["rounds"])
    assert (result.ending, result.rules_version) == ("rounds", 1)
    return result


def test_the_finished_job_is_exported_and_audited(stored_directory: Path, tmp_path: Path) -> None:
    organisation_directory, bundle = stored_directory / "network/Org2", tmp_path / "bundle"
    options = "--identity", organisation_directory / "users/admin", "--store", organisation_directory / "store"

    run_fedloom("export", EXPECTED["finished"]["job"], *options, "--out", bundle)

    audit = verify(bundle, roots=read_roots([stored_directory / "network"]))
    assert (audit.failure, audit.ending, audit.model) == (None, "rounds", EXPECTED["finished"]["model"])


def test_a_secret_shared_job_continues_from_the_shares_that_the_release_submitted(stored_directory: Path) -> None:
    rounds = resume_job(stored_directory, "secret-shared").rounds

    for record, expected in zip(rounds[:2], EXPECTED["secret-shared"], strict=True):
        assert record.model_dump(include=set(expected)) == expected


def test_a_pool_is_sealed_from_the_contributions_that_the_release_encrypted(stored_directory: Path) -> None:
    assert resume_job(stored_directory, "pool").model_dump()["pool"] == EXPECTED["pool"]
