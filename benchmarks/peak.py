"""Benchmark of a client's training as a fraction of one core's peak matrix-multiply rate."""

import timeit
from collections.abc import Callable
from functools import partial

import torch
import typer
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import cases
from benchmarks.harness import DataOption
from benchmarks.tables import print_table
from fedloom import Job
from fedloom.experiments.setup import set_up_experiment
from fedloom.training import devices
from fedloom.training.kernels.matrix_products import AVAILABLE, multiply_matrices
from fedloom.training.loop import fit
from fedloom.training.transfer import to_tensor

_MATRIX_SIZE = 1024


def main(data: DataOption, cifar: cases.CifarOption = None, text: cases.TextOption = None) -> None:
    """Measure FLOP rates. Operations are counted for the direct algorithms, also where Winograd needs fewer."""
    devices.retain_freed_memory()
    with devices.limit_threads(1):
        square, functions = (
            torch.rand(_MATRIX_SIZE, _MATRIX_SIZE),
            {"torch.mm": torch.mm} | ({"oneDNN": multiply_matrices} if AVAILABLE else {}),
        )
        rates = {
            name: 2 * _MATRIX_SIZE**3 / _measure_minimum_time(partial(function, square, square), 20)
            for name, function in functions.items()
        }
        peak = max(rates.values())
        rates |= {name: _measure_flop_rate(job) for name, job in cases.build_jobs(None, data, cifar, text).items()}
    rows = ([name, f"{rate / 1e9:.0f}", f"{rate / peak:.0%}"] for name, rate in rates.items())
    print_table("Float32 arithmetic on one core.", ["Work", "GFLOP/s", "Fraction of the peak"], rows)


def _measure_flop_rate(job: Job) -> float:
    """Return the FLOP rate of the first client's training, including loading and copying out the weights."""
    experiment = set_up_experiment(job)
    torch_model, client_samples = experiment.torch_model, experiment.clients[0]
    # The counter does not know oneDNN's LSTM.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), FlopCounterMode(display=False) as counter:
        torch_model.compute_scores(torch_model.prepare_inputs(to_tensor(client_samples.inputs[:2]))).sum().backward()
    operations: float = counter.get_total_flops() / 2 * len(client_samples)
    return operations / _measure_minimum_time(
        partial(fit, torch_model, experiment.initial_weights, client_samples, job.train, 1), 3
    )


def _measure_minimum_time(operation: Callable[[], object], repetitions: int) -> float:
    return min(timeit.repeat(operation, number=1, repeat=repetitions))


if __name__ == "__main__":
    typer.run(main)
