import pytest

from tests.gateway.harness import start_deployment, train_job


@pytest.fixture(scope="session")
def deployment(embedded_network, tmp_path_factory):
    with start_deployment(embedded_network, tmp_path_factory.mktemp("deployment")) as cluster_and_servers:
        yield cluster_and_servers


@pytest.fixture(scope="session")
def servers(deployment):
    """The gateways of Org1, Org2 and Org3."""
    return deployment[1]


@pytest.fixture(scope="session")
def server(servers):
    """The gateway of Org1."""
    return servers[0]


@pytest.fixture(scope="session")
def trained_job(deployment):
    """The name of a finished job with a pool, in which node-0 attacked in every round."""
    return train_job(*deployment)
