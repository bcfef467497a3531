"""Fixtures for tests that run real nodes and aggregators."""

from contextlib import ExitStack
from pathlib import Path

import pytest

from scripts.drills.cluster import create_cluster


@pytest.fixture(autouse=True)
def repository_working_directory(monkeypatch):
    """Run in the repository root: hosted services import a job's `module:function` from the working directory."""
    monkeypatch.chdir(Path(__file__).parents[2])


@pytest.fixture
def cluster_factory(tmp_path):
    """A function of a network and a job that returns a `JobCluster`. Its path has a space and a quote in it."""
    with ExitStack() as stack:
        yield lambda network, job: stack.enter_context(create_cluster(network, job, tmp_path / "a cluster's files"))
