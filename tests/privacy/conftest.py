from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def repository_directory(monkeypatch):
    """Run in the repository's root: hosted services resolve a job's `module:function` from the working directory."""
    monkeypatch.chdir(Path(__file__).parents[2])
