"""The jobs on which simulators are compared: each model with 10 clients, and with 50 sampled from 1,000."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fedloom import Job, load_job

CifarOption = Annotated[
    Path | None, typer.Option(exists=True, resolve_path=True, help="CIFAR-10's directory, for resnet18.")
]
TextOption = Annotated[Path | None, typer.Option(exists=True, resolve_path=True, help="Text by 1,000 users, for lstm.")]
CasesOption = Annotated[list[str] | None, typer.Option("--case", help="Such as cnn/10 or lstm/1000; all by default.")]

_SIZES = {
    # case: dataset, samples a client, test samples, rounds
    "mlp/10": ("fashion-mnist", 1000, 2000, 12),
    "mlp/1000": ("fashion-mnist", 50, 2000, 12),
    "cnn/10": ("fashion-mnist", 1000, 2000, 4),
    "cnn/1000": ("fashion-mnist", 50, 2000, 6),
    "resnet18/10": ("cifar10", 64, 200, 2),
    "resnet18/1000": ("cifar10", 16, 200, 2),
    "lstm/10": ("text", 100, 200, 3),
    "lstm/1000": ("text", 10, 200, 3),
}
_TEXT_TRAINING = {"batch_size": 20, "learning_rate": 5, "max_gradient_norm": 0.25}


def build_jobs(names: list[str] | None, data: Path, cifar: Path | None, text: Path | None) -> dict[str, Job]:
    """Return the named cases as plain FedAvg jobs. Without `names`, return every case whose dataset has a path."""
    paths = {"fashion-mnist": data, "cifar10": cifar, "text": text}
    available = [name for name, (dataset, *_) in _SIZES.items() if paths[dataset]]
    if missing := set(names or ()) - set(available):
        sys.exit(f"{min(missing)} is no case, or needs --cifar or --text. The cases are {', '.join(_SIZES)}.")
    return {name: load_job(_build_settings(name, paths)) for name in names or available}


def _build_settings(name: str, paths: dict[str, Path | None]) -> dict[str, Any]:
    (model, clients), (dataset, samples, test_samples, rounds) = name.split("/"), _SIZES[name]
    sizes = {"clients": int(clients), "samples_per_client": samples, "test_samples": test_samples}
    return {
        "rounds": rounds,
        "device": "cpu",
        "data": {"dataset": dataset, "path": str(paths[dataset]), **sizes},
        "model": {"name": model},
        "train": _TEXT_TRAINING if dataset == "text" else {},
        "federation": {"sampled_share": min(1, 50 / int(clients))},
        "defence": {"name": "none"},
    }
