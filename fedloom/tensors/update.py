"""A client's change to the model, as 16-bit integers with one power-of-two exponent for each tensor.

Everything that organisations must agree on is computed from these integers, which makes it exact.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedloom.common.reasons import Reason, ReasonCode
from fedloom.tensors import weights
from fedloom.tensors.weights import Array, BytesLike, Layout, MalformedError, TensorType, Weights, flatten_tensor

MIN_EXPONENT, MAX_EXPONENT = -120, 40
NON_FINITE_EXPONENT = 2**15 - 1
"""The exponent of a tensor that holds NaN or infinity. The client still submits it, so that the round does not wait."""
EXPONENTS_KEY = "<exponents>"
WITHHELD_FILE = b"withheld"
"""What a node submits once its privacy budget is spent. Its digest tells every attester so, without a download."""
WITHHELD_DIGEST = weights.compute_digest(WITHHELD_FILE)

_INT16_MAX = 2**15 - 1
_LABEL_KEY = "<label>"


@dataclass(frozen=True)
class QuantisedTensor:
    """A flattened tensor whose elements are `values` × 2^`exponent`."""

    values: Array
    exponent: int


@dataclass(frozen=True)
class Update:
    """What one client submits in one round."""

    changes: dict[str, QuantisedTensor]
    """The change of each parameter and floating-point buffer."""
    integer_buffers: dict[str, Array]
    """The new values, not their changes."""
    sample_count: int


def quantise_tensor(row: Array, *, truncate: bool = False) -> QuantisedTensor:
    """Quantise a flat array to 16 bits, rounding to nearest, or towards zero if `truncate` is set."""
    max_magnitude = max(float(row.max(initial=0)), -float(row.min(initial=0)))
    if not math.isfinite(max_magnitude):
        return QuantisedTensor(np.zeros(row.size, np.int16), NON_FINITE_EXPONENT)
    exponent = max(math.frexp(max_magnitude)[1] - 15, MIN_EXPONENT)
    scaled = row * row.dtype.type(2.0**-exponent)
    if truncate:
        return QuantisedTensor(scaled.astype(np.int16), exponent)
    if math.ldexp(max_magnitude, -exponent) > _INT16_MAX:
        np.minimum(scaled, _INT16_MAX, out=scaled)
    return QuantisedTensor(np.rint(scaled, out=np.empty(row.size, np.int16), casting="unsafe"), exponent)


def dequantise_tensor(tensor: QuantisedTensor) -> Array:
    """Return the exact values of `tensor` as a flat float64 array."""
    values: Array = np.ldexp(tensor.values.astype(np.float64), tensor.exponent)
    return values


def make_update(layout: Layout, previous_model: Weights, trained_model: Weights, sample_count: int) -> Update:
    """Return the update from `previous_model` to `trained_model`.

    Buffers are rounded towards their previous values, so that no variance becomes negative.
    """
    changes = {
        name: quantise_tensor(_subtract_tensors(trained_model[name], previous_model[name]))
        for name in layout.parameters
    }
    for name in layout.buffers:
        change = _subtract_tensors(trained_model[name], previous_model[name])
        change[~np.isfinite(flatten_tensor(previous_model[name]))] = 0  # an attention mask has constant infinities
        changes[name] = quantise_tensor(change, truncate=True)
    return Update(changes, {name: trained_model[name].copy() for name in layout.integer_buffers}, sample_count)


def apply_update(layout: Layout, previous_model: Weights, update: Update) -> dict[str, Array]:
    """Return the model that the update's client trained, up to quantisation."""
    model = {**previous_model, **update.integer_buffers}
    for name, change in update.changes.items():
        old_values = flatten_tensor(previous_model[name])
        new_values = (old_values + dequantise_tensor(change)).astype(old_values.dtype)
        model[name] = new_values.view(previous_model[name].dtype).reshape(previous_model[name].shape)
    return model | {alias: model[name] for alias, name in layout.tied_weights}


def find_update_error(layout: Layout, previous_model: Weights, update: Update) -> Reason | None:
    """Return the reason why `update` must not be scored or averaged, or None if it is valid."""
    if update.sample_count < 1:
        return Reason(ReasonCode.NO_SAMPLES)
    for name, change in update.changes.items():
        if change.exponent == NON_FINITE_EXPONENT:
            return Reason(ReasonCode.NON_FINITE, name)
        if not MIN_EXPONENT <= change.exponent <= MAX_EXPONENT:
            return Reason(ReasonCode.OUT_OF_RANGE, name)
    for name in filter(is_variance, layout.buffers):
        if (flatten_tensor(previous_model[name]) + dequantise_tensor(update.changes[name]) < 0).any():
            return Reason(ReasonCode.NEGATIVE_VARIANCE, name)
    return None


def is_variance(name: str) -> bool:
    """Return whether the buffer `name` is a normalisation layer's running variance."""
    return name.endswith("running_var")


def make_label(job_name: str, round_number: int, client_index: int) -> bytes:
    """Return the label that binds an update file to its origin, so that submitting another node's digest fails."""
    return json.dumps({"format": 1, "job": job_name, "round": round_number, "seat": client_index}).encode()


def encode_labelled_tensors(tensors: Weights, label: bytes) -> bytes:
    """Return a safetensors file that holds `tensors` and `label`."""
    return weights.to_bytes({_LABEL_KEY: np.frombuffer(label, np.uint8), **tensors})


def decode_labelled_tensors(content: BytesLike, label: bytes, expected: Mapping[str, TensorType]) -> dict[str, Array]:
    """Return a file's tensors. Raise MalformedError unless it has `label` and exactly the `expected` tensors."""
    tensors = weights.from_bytes(content)
    if _LABEL_KEY not in tensors or tensors.pop(_LABEL_KEY).tobytes() != label:
        raise MalformedError(Reason(ReasonCode.WRONG_LABEL))
    if mismatch := weights.find_mismatch(tensors, expected):
        raise MalformedError(mismatch)
    return tensors


def encode_update(layout: Layout, update: Update, label: bytes) -> bytes:
    """Return the update's file. The sample count is not in it: the ledger's submission carries that."""
    tensors = {
        EXPONENTS_KEY: np.array([update.changes[name].exponent for name in layout.averaged], np.int16),
        **{name: change.values for name, change in update.changes.items()},
        **update.integer_buffers,
    }
    return encode_labelled_tensors(tensors, label)


def decode_update(
    layout: Layout, previous_model: Weights, content: BytesLike, label: bytes, sample_count: int
) -> Update:
    """Parse an update file. Raise MalformedError if its label, names, shapes or dtypes are not the expected ones."""
    int16 = np.dtype(np.int16)
    expected = {
        EXPONENTS_KEY: ((len(layout.averaged),), int16),
        **{name: (flatten_tensor(previous_model[name]).shape, int16) for name in layout.averaged},
        **{name: (previous_model[name].shape, previous_model[name].dtype) for name in layout.integer_buffers},
    }
    tensors = decode_labelled_tensors(content, label, expected)
    exponents = zip(layout.averaged, tensors[EXPONENTS_KEY].tolist(), strict=True)
    changes = {name: QuantisedTensor(tensors[name], exponent) for name, exponent in exponents}
    return Update(changes, {name: tensors[name] for name in layout.integer_buffers}, sample_count)


def _subtract_tensors(new: Array, old: Array) -> Array:
    new_values = flatten_tensor(new)
    dtype = np.float64 if new_values.itemsize == 8 else np.float32
    with np.errstate(invalid="ignore", over="ignore"):
        difference: Array = np.subtract(new_values, flatten_tensor(old), dtype=dtype)
    return difference
