"""Fixtures for the tests that start a network of their own."""

import pytest

from fedloom.network import chaincode, processes


@pytest.fixture
def network_directory(tmp_path):
    """A path that does not exist yet and needs quoting. Any network there is stopped after the test."""
    directory = tmp_path / 'my "net" é'
    yield directory
    if directory.is_dir():
        processes.stop_processes(directory)


@pytest.fixture
def bin_directory(tmp_path, monkeypatch):
    """The only directory on PATH, initially empty. The chaincode binary is cached, and Fabric is not installed."""
    chaincode.build_binary()
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return tmp_path / "bin"
