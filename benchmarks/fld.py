"""Benchmark of FLD and the default defence against PyOD's COF per layer."""

import statistics
import sys
import time
import tracemalloc
from collections.abc import Mapping
from typing import Annotated

import numpy as np
import torch
import typer
from pyod.models.cof import COF

from benchmarks.tables import format_spread, print_table
from fedloom import load_job
from fedloom.aggregation import LATEST_RULES_VERSION, PlaintextUpdates, ServerState, compute_round
from fedloom.data.samples import SampleSchema
from fedloom.tensors.update import Update, make_update
from fedloom.tensors.weights import Array, Layout, Weights
from fedloom.training.torch_model import TorchModel

_COLOUR_IMAGES, _DIGITS = (
    SampleSchema(shape=shape, dtype="uint8", class_count=10) for shape in ((3, 224, 224), (1, 28, 28))
)
CASES = (("mlp", _DIGITS, 100), ("resnet18", _COLOUR_IMAGES, 10), ("torchvision.models:resnet34", _COLOUR_IMAGES, 10))


def main(
    repetitions: Annotated[int, typer.Option("--turns", min=1, help="Runs of each side, alternating.")] = 3,
) -> None:
    """Time whole aggregations against PyOD's scoring alone, and check that FLD's flags are PyOD's."""
    print_table(
        "Seconds, median (range). Fedloom's include the averaging.",
        ["Clients", "Parameters", "FLD", "The default", "PyOD's COF", "Default/FLD", "PyOD/FLD", "PyOD/default", "MB"],
        [
            _compare_defences(TorchModel(model, schema, torch.device("cpu"), 1), clients, repetitions)
            for model, schema, clients in CASES
        ],
    )
    print("MB is the most that either rule allocates beyond the updates.")


def _compare_defences(torch_model: TorchModel, clients: int, repetitions: int) -> list[object]:
    layout, previous = torch_model.layout, torch_model.get_weights()
    jobs = {name: load_job({"defence": {"name": name}}) for name in ("fld", "default")}
    updates = {client_index: _generate_update(layout, previous, client_index) for client_index in range(clients)}
    state = ServerState(layout, previous, LATEST_RULES_VERSION)

    tracemalloc.start()
    reports = {name: compute_round(job, state, PlaintextUpdates(layout, updates))[1] for name, job in jobs.items()}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    seconds: dict[str, list[float]] = {name: [] for name in (*jobs, "pyod")}
    for _ in range(repetitions):
        for name, job in jobs.items():
            start_time = time.perf_counter()
            compute_round(job, state, PlaintextUpdates(layout, updates))
            seconds[name].append(time.perf_counter() - start_time)
        flags, pyod_seconds = _score_with_pyod(layout, updates, jobs["fld"].defence.threshold)
        seconds["pyod"].append(pyod_seconds)
    if any(
        tuple(np.flatnonzero(flags[:, client_index])) != reports["fld"].flags[client_index] for client_index in updates
    ):
        sys.exit("The flags differ, so the times do not compare.")

    fld, default, pyod = map(statistics.median, seconds.values())
    ratios = (f"{ratio:.1f}" for ratio in (default / fld, pyod / fld, pyod / default))
    parameters = sum(previous[name].size for name in layout.parameters)
    return [clients, f"{parameters:,}", *map(format_spread, seconds.values()), *ratios, f"{peak / 1e6:.0f}"]


def _generate_update(layout: Layout, previous: Weights, client_index: int) -> Update:
    """Return a random update. Clients 0 and 1 have larger norms, so that the defences reject them."""
    random = np.random.default_rng(client_index)
    trained = {
        name: previous[name] + random.standard_normal(previous[name].shape, np.float32) * size
        for name in layout.averaged
        for size in [random.uniform(0.001, 0.002) * (5 if client_index < 2 else 1)]
    }
    return make_update(layout, previous, {**previous, **trained}, sample_count=1000)


def _score_with_pyod(layout: Layout, updates: Mapping[int, Update], threshold: float) -> tuple[Array, float]:
    """Return PyOD's flags by layer and client, and its time without the construction of its input matrices."""
    scores, seconds = [], 0.0
    for name in layout.parameters:
        changes = (update.changes[name] for update in updates.values())
        matrix = np.stack([np.ldexp(change.values.astype(np.float64), change.exponent) for change in changes])
        start_time = time.perf_counter()
        scores.append(COF(n_neighbors=len(updates) - 1, method="fast").fit(matrix).decision_scores_)
        seconds += time.perf_counter() - start_time
    deviations = np.abs(scores - np.median(scores, axis=1, keepdims=True))
    return deviations > threshold * np.median(deviations, axis=1, keepdims=True), seconds


if __name__ == "__main__":
    typer.run(main)
