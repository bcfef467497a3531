"""The inputs of the golden values. They must not change, and they import nothing from Fedloom.

Pseudo-random values are SHAKE-256 output scaled by powers of two, so they are the same on every processor and with
every version of NumPy.
"""

import hashlib
import math
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]

JOB_NAME = "golden"
CLIENT_COUNT, ROUND_COUNT, EMPTY_ROUND = 12, 11, 6

_BLOCKS = [f"block{index}.weight" for index in range(16)]
"""With this many layers, one of them can exceed its limit while the whole update does not."""
LAYOUT = {
    "format": 1,
    "layers": ["wide.weight", "wide.bias", "middle.weight", "half.weight", *_BLOCKS, "head.weight", "head.bias"],
    "buffers": ["norm.running_mean", "norm.running_var"],
    "counters": ["norm.num_batches_tracked", "histogram", "mask"],
    "ties": [["decoder.weight", "middle.weight"]],
}
_FLOAT_TENSORS = {
    "wide.weight": ((64, 160), "float32"),
    "wide.bias": ((64,), "float32"),
    "middle.weight": ((20, 30), "float64"),
    "half.weight": ((300,), "float16"),
    **dict.fromkeys(_BLOCKS, ((16, 16), "float32")),
    "head.weight": ((10, 30), "float64"),
    "head.bias": ((10,), "float32"),
    "norm.running_mean": ((150,), "float32"),
    "norm.running_var": ((150,), "float64"),
}

LEDGER_DEFENCES = ("default", "none", "fld", "median", "trimmed-mean", "krum", "multi-krum", "bulyan", "rfa")
_BY_SAMPLES = {"federation": {"weighting": "samples", "max_samples": 5000}}
ROUND_SETTINGS: dict[str, dict[str, Any]] = {
    **{name: {"defence": {"name": name}} for name in LEDGER_DEFENCES},
    **{f"{name}-weighted": {"defence": {"name": name, "attackers": 1}} | _BY_SAMPLES for name in LEDGER_DEFENCES},
    **{f"{name}-merged": {"defence": {"name": name}, "privacy": {"merge": True}} for name in ("default", "fld")},
    "fld-flattened": {"defence": {"name": "fld", "flatten": True, "threshold": 2.0}},
}
"""The job settings of each scenario. All scenarios get the same updates."""


def generate_integers(seed: str, shape: tuple[int, ...]) -> NDArray[np.int64]:
    """Return integers from -128 to 127 that depend only on `seed`."""
    content = hashlib.shake_256(seed.encode()).digest(math.prod(shape))
    return np.frombuffer(content, np.int8).astype(np.int64).reshape(shape)


def build_initial_model() -> Tensors:
    """Return a model with every kind of tensor in `LAYOUT`, and a frozen one."""
    model = {
        name: (1 + generate_integers(name, shape) / 256).astype(dtype)
        for name, (shape, dtype) in _FLOAT_TENSORS.items()
    }
    return model | {
        "norm.num_batches_tracked": np.array(0, np.int64),
        "histogram": np.zeros(5, np.int32),
        "mask": np.zeros(4, bool),
        "decoder.weight": model["middle.weight"],
        "frozen.weight": np.arange(6, dtype=np.float32),
    }


def list_clients(round_number: int) -> list[int]:
    """Return the clients that submit in a round: none in `EMPTY_ROUND`, and client 0 only in odd rounds."""
    return [] if round_number == EMPTY_ROUND else list(range(1 - round_number % 2, CLIENT_COUNT))


def get_sample_count(client_index: int) -> int:
    """Return a client's declared sample count. That of client 3 is above every cap."""
    return 100_000 if client_index == 3 else 90 + 7 * client_index


def build_trained_model(previous: Tensors, round_number: int, client_index: int) -> Tensors:
    """Return a client's model after training from `previous`."""
    trained = dict(previous)
    for name, (_, dtype) in _FLOAT_TENSORS.items():
        trained[name] = (previous[name] + _generate_change(name, round_number, client_index) / 2**16).astype(dtype)
    seed = f"{round_number} {client_index}"
    return trained | {
        "norm.num_batches_tracked": np.array(10 * round_number + client_index, np.int64),
        "histogram": generate_integers(seed, (5,)).astype(np.int32),
        "mask": generate_integers(seed, (4,)) > 0,
    }


def _generate_change(name: str, round_number: int, client_index: int) -> NDArray[np.int64]:
    """Return a shared direction plus noise. Clients 1, 2, 4, 5, 7 and 8 each trigger a check of the default defence."""
    shape = _FLOAT_TENSORS[name][0]
    is_colluding = client_index in (7, 8) and round_number in (4, 5)
    noise = generate_integers(f"{name} {round_number} {'colluders' if is_colluding else client_index}", shape)
    change = generate_integers(f"{name} {round_number}", shape) // 3 + noise
    if is_colluding:
        return change * 5 // 4
    if client_index == 1 and round_number > 1:  # Rejected often enough in a row to be readmitted once.
        return change * 12
    if (client_index, round_number, name) == (2, 9, "head.weight"):
        return change * 4
    if (client_index, round_number, name) == (4, 2, "norm.running_mean"):
        return change * 40
    if (client_index, round_number, name) == (5, 11, "wide.weight"):
        change[:, :16] *= 4
    return change


def build_invalid_updates(valid_file: bytes) -> dict[str, tuple[bytes, int]]:
    """Return, by case, an update file and a sample count that an organisation must refuse."""
    tensors = safetensors.numpy.load(valid_file)
    exponent_count = len(tensors["<exponents>"])

    def edit_file(changes: dict[str, Any]) -> tuple[bytes, int]:
        return safetensors.numpy.save({name: t for name, t in (tensors | changes).items() if t is not None}), 10

    return {
        "no samples": (valid_file, 0),
        "not safetensors": (b"not a model", 10),
        "wrong label": edit_file({"<label>": np.zeros(3, np.uint8)}),
        "missing tensor": edit_file({"wide.bias": None}),
        "extra tensor": edit_file({"extra": np.zeros(1, np.int16)}),
        "wrong shape": edit_file({"wide.bias": np.zeros(3, np.int32)}),
        "not finite": edit_file({"<exponents>": np.full(exponent_count, 2**15 - 1, np.int16)}),
        "out of range": edit_file({"<exponents>": np.full(exponent_count, 41, np.int16)}),
        "negative variance": edit_file({"<exponents>": np.zeros(exponent_count, np.int16)}),
    }


def build_invalid_contributions() -> dict[str, bytes]:
    """Return, by case, a contribution that a labelled pool of float32[2] samples in 3 classes must refuse."""
    inputs, labels = np.zeros((4, 2), np.float32), np.zeros(4, np.int64)
    cases: dict[str, Tensors] = {
        "no labels": {"inputs": inputs},
        "wrong shape": {"inputs": inputs.reshape(2, 4), "labels": labels},
        "not finite": {"inputs": inputs + np.nan, "labels": labels},
        "wrong label type": {"inputs": inputs, "labels": labels.astype(np.int32)},
        "label out of range": {"inputs": inputs, "labels": labels + 3},
        "empty": {"inputs": inputs[:0], "labels": labels[:0]},
        "too large": {"inputs": inputs, "labels": labels},
    }
    return {case: safetensors.numpy.save(tensors) for case, tensors in cases.items()}


def build_job(client_count: int, round_count: int, **tables: Any) -> dict[str, Any]:
    """Return the settings of a small job that trains `models.build_model` on the bundled digits."""
    return {
        "rounds": round_count,
        "device": "cpu",
        "data": {"dataset": "digits", "clients": client_count, "samples_per_client": 64, "test_samples": 60},
        "model": {"name": "tests.release.models:build_model"},
        "train": {"batch_size": 16},
        **tables,
    }


ATTACK = {"name": "constrain-and-scale", "clients": [0], "start_round": 2, "scale": 8.0}
SECRET_SHARED = {"mode": "secret-shared"}

NETWORK_JOBS = {
    "finished": build_job(3, 1, defence={"name": "median"}),
    "secret-shared": build_job(6, 3, privacy=SECRET_SHARED, attack=ATTACK),
    "pool": build_job(3, 1, pool={"alpha": 0.5, "difficulty": 4}),
}
"""The jobs on the stored embedded network."""

SIMULATED_JOBS = {
    "finished": build_job(6, 3, attack=ATTACK, pool={"alpha": 0.25, "labels": True}, measure={"divergence": True}),
    "unfinished": build_job(6, 4, attack=ATTACK),
    "budget": build_job(2, 4, privacy={"budget": {"epsilon": 3.0, "noise": 1.5}})
    | {"model": {"name": "tests.release.models:build_linear_model"}},
}
"""The jobs of the stored result directories."""
