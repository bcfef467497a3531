"""A pytest plugin with real ledgers, each started on first use and shared by the whole run."""

import pytest

from fedloom.network import is_fabric_installed, running

NETWORK_DIRECTORY_NAME = "a net's $folder: #1"
"""It has characters that a shell or YAML would interpret."""


@pytest.fixture(scope="session")
def needs_fabric():
    if not is_fabric_installed():
        pytest.skip("Hyperledger Fabric is not installed (`fedloom network install`)")


@pytest.fixture(scope="session")
def fabric_network(needs_fabric, tmp_path_factory):
    with running(tmp_path_factory.mktemp("fabric") / NETWORK_DIRECTORY_NAME, embedded=False) as network:
        yield network


@pytest.fixture(scope="session")
def embedded_network(tmp_path_factory):
    with running(tmp_path_factory.mktemp("embedded") / NETWORK_DIRECTORY_NAME, embedded=True) as network:
        yield network


@pytest.fixture(scope="session", params=["embedded", "fabric"])
def network(request):
    return request.getfixturevalue(f"{request.param}_network")
