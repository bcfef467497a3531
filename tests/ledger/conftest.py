import socket
from contextlib import ExitStack

import pytest

from tests.ledger.calls import ClientFactory, propose_job
from tests.ledger.relay import Relay


@pytest.fixture
def clients(network):
    with ExitStack() as stack:
        yield ClientFactory(network, stack)


@pytest.fixture
def admin(clients):
    """Org1's admin, whose peer has every block of the earlier tests."""
    client = clients.open_client()
    propose_job(client)
    return client


@pytest.fixture
def relay(admin):
    """A relay to Org1's first peer."""
    with Relay(admin.profile.connection.peers[0]) as relay:
        yield relay


@pytest.fixture
def dead_address():
    """The address of a bound socket that does not listen, and so refuses every connection."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"
