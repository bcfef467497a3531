"""A local Fabric network: its listening ports, its admin API, and private data during an outage."""

import os
import random
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import psutil
import pytest

from fedloom.ledger.client import Watermark
from fedloom.ledger.errors import Refused, Unavailable
from fedloom.ledger.profile import POOL_CHANNEL
from fedloom.network import running, start_network
from fedloom.network.fabric_release import require_fabric_binaries
from tests.ledger.calls import invoke_contract, offer_chunks, read_chunk, retry_on_error, start_job
from tests.network.helpers import connect_client, find_processes_in, get_process_ids

_UNDETECTED_OUTAGE_SECONDS = 2
"""Just below gossip's `dialTimeout`: messages to a killed peer have queued up, and it still counts as alive."""


@contextmanager
def simulate_outage(network, organisation):
    """Kill the processes of `organisation`, with the supervisor suspended until the block exits."""
    pids = get_process_ids(network.directory)
    os.kill(pids["supervisor"], signal.SIGSTOP)
    try:
        for name, pid in pids.items():
            if name.startswith(organisation):
                os.kill(pid, signal.SIGKILL)
        yield
    finally:
        os.kill(pids["supervisor"], signal.SIGCONT)


def test_all_servers_listen_on_loopback_only(network):
    connections = [
        connection for process in find_processes_in(network.directory) for connection in process.net_connections()
    ]
    addresses = [connection.laddr for connection in connections if connection.status == psutil.CONN_LISTEN]
    assert {address.ip.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    assert {address.port for address in addresses} >= set(network.ports)


def test_orderer_admin_port_rejects_a_node_certificate(fabric_network):
    orderer = fabric_network.get_servers("orderer", "Org1")[0]

    def list_channels(identity):
        command = [require_fabric_binaries()["osnadmin"], "channel", "list", "-o", orderer.admin_address]
        command += ["--ca-file", fabric_network.directory / "Org1/tls-ca/cert.pem"]
        command += ["--client-cert", identity / "tls-cert.pem", "--client-key", identity / "tls-key.pem"]
        return subprocess.run(command, capture_output=True, text=True).stdout

    assert '"pool"' in list_channels(fabric_network.directory / "Org1/operator")
    assert '"pool"' not in list_channels(fabric_network.identity("Org1", "node", "node"))


@pytest.mark.usefixtures("fabric_network")
def test_private_data_commits_with_one_organisation_down_and_reaches_it_after_restart(network_directory):
    chunk, watermark = random.Random(1).randbytes(999_999), Watermark()
    with running(network_directory) as network, ExitStack() as clients:

        def create_client(organisation="Org1", role="admin"):
            return clients.enter_context(connect_client(network, organisation, role, watermark))

        def read_first_chunk(organisation):
            """A peer that missed the private data refuses the query until it has reconciled it."""
            return retry_on_error(
                partial(read_chunk, create_client(organisation, "aggregator"), job, 0), (Refused, Unavailable)
            )

        job, node = start_job(create_client), create_client(role="node")
        with simulate_outage(network, "Org2"):
            time.sleep(_UNDETECTED_OUTAGE_SECONDS)
            offer_chunks(node, job, [chunk])
            invoke_contract(node, "Give", POOL_CHANNEL, {"chunk": chunk}, job=job, index=0)
            assert read_first_chunk("Org3") == chunk
        start_network(network_directory)
        assert read_first_chunk("Org2") == chunk
