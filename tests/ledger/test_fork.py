"""A process that has used the ledger can fork simulation workers."""

import os
import subprocess
import sys

PROGRAM = """
import os, sys, threading
from pathlib import Path
import grpc
from fedloom.ledger.client import Client
from fedloom.ledger.profile import Profile

client, has_queried = Client(Profile.load(Path(sys.argv[1]))), threading.Event()

def query_forever():
    while True:
        client.height("training")
        has_queried.set()

threading.Thread(target=query_forever, daemon=True).start()
has_queried.wait()
for _ in range(20):
    if not (pid := os.fork()):
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
client.height("training")
os._exit(0)
"""


def test_grpc_runs_no_fork_handler_while_the_client_is_in_use(embedded_network):
    environment = {name: value for name, value in os.environ.items() if name != "GRPC_ENABLE_FORK_SUPPORT"}
    command = [sys.executable, "-c", PROGRAM, embedded_network.identity("Org1", "admin", "admin")]
    process = subprocess.run(command, env=environment | {"GRPC_VERBOSITY": "INFO"}, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "fork" not in process.stderr
