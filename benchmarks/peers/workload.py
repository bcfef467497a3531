"""A job's inputs as a peer receives them, and the timings that the peer returns."""

import functools
import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

Samples = tuple[Tensor, Tensor]


@dataclass
class Workload:
    """A job's model, samples, client schedule and training settings."""

    model: nn.Module
    clients: dict[int, Samples]
    """The samples of every client that trains in some round."""
    cohorts: list[list[int]]
    """The clients of each round."""
    test: Samples
    batch_size: int
    test_batch_size: int
    learning_rate: float
    max_gradient_norm: float | None

    @property
    def rounds(self) -> int:
        """The number of rounds."""
        return len(self.cohorts)


@dataclass
class RoundTimings:
    """The end time of each round of a workload, and the final accuracy."""

    end_times: list[float] = field(default_factory=list)
    """`time.perf_counter()` at the end of each round."""
    accuracy: float = 0.0
    """The accuracy after the last round."""

    def end_round(self, accuracy: float) -> None:
        """Record that a round has ended with `accuracy`."""
        self.end_times.append(time.perf_counter())
        self.accuracy = accuracy

    def write_json(self, workload_path: str) -> None:
        """Write the timings beside the workload's file."""
        Path(workload_path).with_suffix(".json").write_text(json.dumps(asdict(self)))


@functools.lru_cache(maxsize=1)
def load_workload(path: str) -> Workload:
    """Load a workload once per process, so that its tensors are in memory in every round."""
    workload: Workload = torch.load(path, weights_only=False, mmap=True)
    return workload


def fit(workload: Workload, client: int) -> None:
    """Train `workload.model` for one epoch on the samples of `client`."""
    inputs, labels = workload.clients[client]
    optimiser = torch.optim.SGD(workload.model.train().parameters(), lr=workload.learning_rate)
    for rows in torch.randperm(len(labels)).split(workload.batch_size):
        optimiser.zero_grad()
        compute_loss(workload.model, inputs[rows], labels[rows]).backward()
        if workload.max_gradient_norm:
            torch.nn.utils.clip_grad_norm_(workload.model.parameters(), workload.max_gradient_norm)
        optimiser.step()


def compute_accuracy(workload: Workload, samples: Samples) -> float:
    """Return the accuracy of `workload.model` on `samples`."""
    batches = zip(*(part.split(workload.test_batch_size) for part in samples), strict=True)
    return sum(count_correct(workload.model.eval(), *batch) for batch in batches) / count_labels(samples[1])


def compute_loss(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy. Text has one label per word, and negative labels are ignored."""
    return nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


@torch.inference_mode()
def count_correct(model: nn.Module, inputs: Tensor, labels: Tensor) -> int:
    """Count the correct predictions."""
    return int((model(inputs).argmax(dim=-1) == labels).sum())


def count_labels(labels: Tensor) -> int:
    """Count the labels that are not ignored."""
    return int((labels >= 0).sum())
