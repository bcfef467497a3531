"""FedAvg in Flower's deployment: `python -m benchmarks.peers.flower_deployed WORKLOAD...`.

A SuperLink and one SuperNode for each client, without TLS. The server evaluates.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.peers.workload import load_workload

_PROJECT = """
[project]
name = "benchmark"
version = "1.0.0"
[tool.flwr.app]
publisher = "benchmark"
components = { serverapp = "app:server", clientapp = "app:client" }
"""
_APP = """
from functools import partial
from benchmarks.peers.flower import ClientApp, ServerApp, handle_train, run_server
client = ClientApp()
server = ServerApp()
client.train()(handle_train)
server.main()(partial(run_server, {paths!r}, 0))
"""


def main(*paths: str) -> None:
    """Start a SuperLink and the SuperNodes, and run the workloads at `paths`."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        (app := Path(directory, "app")).mkdir()
        (app / "pyproject.toml").write_text(_PROJECT)
        (app / "app.py").write_text(_APP.format(paths=paths))
        port, *node_ports = _find_free_ports(1 + len(load_workload(paths[0]).clients))
        link = f"127.0.0.1:{port}"
        Path(directory, "config.toml").write_text(
            f'[superlink]\ndefault = "here"\nhere = {{ address = "{link}", insecure = true }}'
        )
        programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        os.environ |= {"FLWR_HOME": directory, "PATH": programs, "PYTHONPATH": str(Path.cwd())}

        def start_process(*command: str) -> None:
            stack.callback(stack.enter_context(subprocess.Popen([*command, "--insecure"])).terminate)

        start_process("flower-superlink", "--port", str(port), "--disable-runtime-dependency-installation")
        _wait_for_listener(port)
        for node_port in node_ports:
            start_process("flower-supernode", "--superlink", link, f"--port={node_port}")
        subprocess.run(["flwr", "run", app, "--stream"], check=True)


def _find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _wait_for_listener(port: int) -> None:
    for _ in range(600):
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.1)
    sys.exit("The SuperLink did not start.")


if __name__ == "__main__":
    main(*sys.argv[1:])
