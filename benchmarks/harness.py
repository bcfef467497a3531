"""Runs a peer framework in its own environment, on the exact inputs of a Fedloom job."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from benchmarks.peers.workload import RoundTimings, Workload
from fedloom.common.processes import get_cpu_count
from fedloom.data.samples import Samples
from fedloom.experiments.setup import set_up_experiment
from fedloom.job import Job
from fedloom.job.client_sampling import sample_by_organisation
from fedloom.training.torch_model import PREDICTION_BATCH_SIZE
from fedloom.training.transfer import to_tensor

ROOT = Path(__file__).parent.parent

DataOption = Annotated[
    Path, typer.Option(exists=True, file_okay=False, resolve_path=True, help="Fashion-MNIST's directory.")
]
EnvironmentsOption = Annotated[
    Path | None,
    typer.Option(exists=True, resolve_path=True, help="A directory of existing environments named flwr and pfl."),
]
TunedOption = Annotated[
    bool, typer.Option(help="Give the peers Fedloom's channels-last weights and allocator settings.")
]

_OFFLINE_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    "PFL_PYTORCH_DEVICE": "cpu",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes loopback Ray's address
    "RAY_USAGE_STATS_ENABLED": "0",
}
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(512 << 20)}


def build_fashion_job(data: Path, model: str, rounds: int, **sizes: int) -> dict[str, Any]:
    """Return a Fashion-MNIST job with Fedloom's defaults: batch size 64, one epoch of SGD, the default defence."""
    dataset = {"dataset": "fashion-mnist", "path": str(data), **sizes}
    return {"rounds": rounds, "device": "cpu", "model": {"name": model}, "data": dataset}


def get_peer_python(name: str, environments: Path | None) -> Path:
    """Return the interpreter of a peer's environment, which must have this environment's version of torch."""
    directory, version = (environments or ROOT / ".peers_cache") / name, torch.__version__.partition("+")[0]
    python = directory / "bin/python"
    if not environments:
        run_command(["uv", "venv", "--allow-existing", "--no-project", "--python", "3.11", directory])
        run_command(["uv", "pip", "install", "-p", python, "-r", f"benchmarks/peers/{name}.txt", f"torch=={version}"])
    found = run_command([python, "-c", "from importlib.metadata import version; print(version('torch'))"]).strip()
    if found.partition("+")[0] != version:
        sys.exit(f"{directory} has torch {found}, and Fedloom has {version}. Install the same version in both.")
    return python


def get_simulator_commands(environments: Path | None) -> dict[str, list[str | Path]]:
    """Return the command of each peer's simulator, in two configurations each."""
    flwr, pfl, count = get_peer_python("flwr", environments), get_peer_python("pfl", environments), str(get_cpu_count())
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"]
    return {
        "flower-server": [flwr, "-m", "benchmarks.peers.flower", "server", count],
        "flower-clients": [flwr, "-m", "benchmarks.peers.flower", "clients", count],
        "pfl-threads": [pfl, "-m", "benchmarks.peers.pfl_research"],
        "pfl-processes": [pfl, *torchrun, "-m", "benchmarks.peers.pfl_research"],
    }


def export_workload(job: Job, path: Path, tuned: bool) -> Path:
    """Write the job's layers, initial weights and scaled samples to `path` as a `Workload`."""
    experiment = set_up_experiment(job)
    memory_format = torch.channels_last if tuned else torch.contiguous_format
    model = experiment.torch_model.module
    if not isinstance(model, torch.nn.Sequential):
        model = torch.fx.symbolic_trace(model)  # the same layers, in a form that loads without Fedloom
    for weight in model.parameters():
        if weight.dim() == 4:
            weight.data = torch.empty_like(weight, memory_format=memory_format).copy_(weight.data)

    def convert_samples(samples: Samples) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = experiment.torch_model.prepare_inputs(to_tensor(samples.inputs))
        if (
            inputs.dim() == 4
        ):  # with one channel, the inputs' strides alone decide whether torch convolves channels-last
            inputs = torch.empty_like(inputs, memory_format=memory_format).copy_(inputs)
        return inputs, to_tensor(samples.labels)

    organisations = experiment.client_organisations
    cohorts = [sample_by_organisation(job, round_number, organisations) for round_number in range(1, job.rounds + 1)]
    clients = {client: convert_samples(experiment.clients[client]) for cohort in cohorts for client in cohort}
    settings = job.train.batch_size, PREDICTION_BATCH_SIZE, job.train.learning_rate, job.train.max_gradient_norm
    torch.save(Workload(model, clients, cohorts, convert_samples(experiment.test), *settings), path)
    return path


def run_peer(command: Sequence[str | Path], workloads: Sequence[Path], tuned: bool) -> list[RoundTimings]:
    """Run a peer's `command` on `workloads`, and return its timings for each."""
    with tempfile.TemporaryDirectory() as home_directory:
        # Without this file Ray asks the clouds' metadata addresses where it is, even with usage statistics off.
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")
        run_command(
            [*command, *workloads], HOME=home_directory, **_OFFLINE_ENVIRONMENT, **(_KEEP_FREED_MEMORY if tuned else {})
        )
    return [RoundTimings(**json.loads(workload.with_suffix(".json").read_text())) for workload in workloads]


def run_command(command: Sequence[str | Path], **variables: str) -> str:
    """Run `command` and return its standard output. If it fails, exit with its output."""
    try:
        process = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    except FileNotFoundError:
        sys.exit(f"{command[0]} does not exist. Install it first.")
    if process.returncode:
        sys.exit(f"{process.stdout}{process.stderr}\n{command[0]} failed with status {process.returncode}.")
    return process.stdout
