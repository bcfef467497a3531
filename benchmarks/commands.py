"""Benchmark of the network commands, each timed as a whole process."""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import tomli_w
import typer

from benchmarks.harness import run_command
from benchmarks.tables import print_table
from fedloom import network
from fedloom.network import chaincode, ports

_FEDLOOM = [sys.executable, "-m", "fedloom_cli"]
_JOB = {"rounds": 3, "device": "cpu", "data": {"clients": 10}}


def main(demo: Annotated[bool, typer.Option(help="Time `fedloom demo` too.")] = True) -> None:
    """Time the commands on each ledger, with the chaincode built. The job is three rounds of ten nodes on digits."""
    chaincode.build_binary()
    fabric, embedded = _time_commands(embedded=False), _time_commands(embedded=True)
    rows = ([name, f"{fabric[name]:.2f}", f"{embedded[name]:.2f}"] for name in fabric)
    print_table("Seconds for a whole command.", ["Command", "Fabric", "Embedded"], rows)
    if demo:
        with tempfile.TemporaryDirectory() as directory:
            start_time = time.perf_counter()
            run_command([*_FEDLOOM, "demo", "--out", Path(directory, "demo")])
            print(f"`fedloom demo` took {time.perf_counter() - start_time:.1f} s on Fabric.")


def _time_commands(embedded: bool) -> dict[str, float]:
    seconds = {}

    def time_command(name: str, *arguments: str | Path) -> None:
        start_time = time.perf_counter()
        run_command([*_FEDLOOM, *arguments])
        seconds[name] = time.perf_counter() - start_time

    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        network_directory, job, output_directory = (Path(directory, name) for name in ("net", "job.toml", "out"))
        job.write_text(tomli_w.dumps(_JOB))
        up = ["network", "up", str(network_directory), *["--embedded"] * embedded]
        time_command("network up, new", *up)
        stack.callback(network.stop_network, network_directory)
        _wait_for_services(network_directory)
        time_command("network status", "network", "status", network_directory)
        time_command("doctor", "doctor", network_directory)
        start_time = time.perf_counter()
        with subprocess.Popen(
            [*_FEDLOOM, "run", job, "--out", output_directory, "--network", network_directory], stdout=subprocess.PIPE
        ) as hosted:
            next(line for line in hosted.stdout or () if line.startswith(b"round"))
            seconds["run, to its first round"] = time.perf_counter() - start_time
            hosted.communicate()
        seconds["run, to its end"] = time.perf_counter() - start_time
        time_command("audit", "audit", output_directory / "audit")
        time_command("network down", "network", "down", network_directory)
        time_command("network up, again", *up)
    return seconds


def _wait_for_services(directory: Path) -> None:
    """Wait for the aggregators and gateways, which `network up` starts in the background."""
    for organisation_directory in network.open_network(directory).organisation_directories:
        while not ports.is_listening(organisation_directory.site.store_port):
            time.sleep(0.1)
    time.sleep(1)


if __name__ == "__main__":
    typer.run(main)
