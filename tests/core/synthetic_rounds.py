"""Synthetic rounds. A client's change of a small model is one row of numbers that quantisation preserves exactly."""

import numpy as np

import fedloom
from fedloom.aggregation import LATEST_RULES_VERSION, PlaintextUpdates, ServerState, compute_round
from fedloom.defences import Candidates
from fedloom.tensors.update import make_update
from fedloom.tensors.weights import Layout

MEAN, VARIANCE, COUNTER = "norm.running_mean", "norm.running_var", "norm.num_batches_tracked"
LAYOUT = Layout(parameters=("first", "second", "third", "last"), buffers=(MEAN, VARIANCE), integer_buffers=(COUNTER,))
SIZE = 300
PARAMETERS, BUFFERS = slice(4 * SIZE), slice(4 * SIZE, None)
INITIAL_MODEL = {name: np.ones(SIZE) for name in LAYOUT.averaged} | {COUNTER: np.array(0)}


def make_job(defence="none", **changes):
    """Return a job with `changes`, in whose names a double underscore stands for a dot."""
    settings = {key.replace("__", "."): value for key, value in changes.items()}
    return fedloom.load_job({"device": "cpu", "defence": {"name": defence}}, settings)


def get_slice(name):
    """Return the slice of a row that belongs to the tensor `name`."""
    start = SIZE * LAYOUT.averaged.index(name)
    return slice(start, start + SIZE)


def make_honest_rows(count=10, seed=0):
    """Return rows with a common component, and a larger independent one."""
    rng, width = np.random.default_rng(seed), SIZE * len(LAYOUT.averaged)
    return (rng.integers(-100, 101, width) + rng.integers(-200, 201, (count, width))) / 2**14


def make_updates(rows, sample_counts=100):
    """Return one update for each row, by client index."""

    def make_client_update(row, count):
        trained = {name: INITIAL_MODEL[name] + row[get_slice(name)] for name in LAYOUT.averaged}
        return make_update(LAYOUT, INITIAL_MODEL, trained | {COUNTER: np.array(7)}, count)

    return dict(enumerate(map(make_client_update, rows, np.broadcast_to(sample_counts, len(rows)).tolist())))


def make_candidates(job, rows):
    """Return a defence's input for round 1."""
    return Candidates(job, 1, LAYOUT, range(len(rows)), list(make_updates(rows).values()), {})


def aggregate_plaintext(job, layout, model, updates, previous_report):
    """Return the next model and the report, under the latest rules."""
    state = ServerState.from_report(layout, model, previous_report, LATEST_RULES_VERSION)
    next_state, report = compute_round(job, state, PlaintextUpdates(layout, updates))
    return next_state.model, report


def run_round(job, rows, previous_report=None, sample_counts=100):
    """Return the model's change as a row, and the report."""
    model, report = aggregate_plaintext(job, LAYOUT, INITIAL_MODEL, make_updates(rows, sample_counts), previous_report)
    return np.concatenate([model[name] - INITIAL_MODEL[name] for name in LAYOUT.averaged]), report


def dequantise_tensor(change):
    """Return the tensor's values, computed independently of the library."""
    return np.ldexp(change.values.astype(np.float64), change.exponent)


def assert_close(actual, expected, tolerance=1e-12):
    """Assert equality up to an absolute `tolerance`."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
