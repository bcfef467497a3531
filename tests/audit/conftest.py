"""The audit's tests have ledgers of their own: every bundle holds a whole chain, so the chains must stay short."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from fedloom.audit import read_roots
from fedloom.network import Network, running
from tests.audit.scripted import REFERENCE_SETTINGS, ScriptedJob, create_scripted_job, run_reference_job


@dataclass(frozen=True)
class ReferenceRun:
    """The result of `run_reference_job` on one network."""

    network: Network
    job: ScriptedJob
    roots: list[bytes]
    partial_bundle: Path
    partial_head: str
    bundle: Path


def create_reference_run(network: Network, tmp_path_factory: pytest.TempPathFactory) -> ReferenceRun:
    directory = tmp_path_factory.mktemp("job") / "a job's $directory"
    with create_scripted_job(network, directory, **REFERENCE_SETTINGS) as job:
        return ReferenceRun(network, job, read_roots([network.directory]), *run_reference_job(job))


@pytest.fixture(scope="package")
def embedded_reference(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ReferenceRun]:
    with running(tmp_path_factory.mktemp("audit") / "net", embedded=True) as network:
        yield create_reference_run(network, tmp_path_factory)


@pytest.fixture(scope="package")
def fabric_reference(needs_fabric: None, tmp_path_factory: pytest.TempPathFactory) -> Iterator[ReferenceRun]:
    with running(tmp_path_factory.mktemp("audit") / "net", embedded=False) as network:
        yield create_reference_run(network, tmp_path_factory)


@pytest.fixture(params=["embedded", "fabric"])
def reference(request: pytest.FixtureRequest) -> ReferenceRun:
    return request.getfixturevalue(f"{request.param}_reference")


@pytest.fixture
def bundle_copy(reference: ReferenceRun, tmp_path: Path) -> Path:
    return shutil.copytree(reference.bundle, tmp_path / "audit")


@pytest.fixture(scope="module")
def module_network(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Network]:
    with running(tmp_path_factory.mktemp("audit") / "net", embedded=True) as network:
        yield network


@pytest.fixture
def job_factory(module_network: Network, tmp_path: Path) -> Iterator[Callable[..., ScriptedJob]]:
    with ExitStack() as stack:

        def create_job(network: Network = module_network, **settings: Any) -> ScriptedJob:
            return stack.enter_context(create_scripted_job(network, tmp_path, **settings))

        yield create_job
