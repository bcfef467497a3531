"""A model's tensors, the role of each in a round, and their safetensors encoding."""

import hashlib
import importlib
import json
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt

from fedloom.common.config import Settings
from fedloom.common.reasons import Reason, ReasonCode

Array = NDArray[Any]
Weights = Mapping[str, Array]
BytesLike = bytes | memoryview
TensorType = tuple[tuple[int, ...], np.dtype[Any]]
"""A tensor's shape and dtype."""

_DTYPE_BY_CODE = {
    "U64": "uint64",
    "I64": "int64",
    "F64": "float64",
    "C64": "complex64",
    "F32": "float32",
    "U32": "uint32",
    "I32": "int32",
    "BF16": "bfloat16",
    "F16": "float16",
    "U16": "uint16",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}
"""NumPy's dtype name for each safetensors code, in the order in which a file stores tensors."""
_CODE_BY_DTYPE = {dtype_name: name for name, dtype_name in _DTYPE_BY_CODE.items()}
_MAX_HEADER_BYTES = 16 << 20


class MalformedError(ValueError):
    """Bytes from another party are invalid. The message is the rejection reason that their sender receives."""

    @property
    def reason(self) -> Reason:
        """The message if it is a `Reason`, and otherwise `ReasonCode.MALFORMED`."""
        return self.args[0] if isinstance(self.args[0], Reason) else Reason(ReasonCode.MALFORMED)


class Layout(Settings):
    """The roles of the tensors that change in a round. All other tensors are frozen, and are not in updates."""

    format: Literal[1] = 1
    parameters: tuple[str, ...] = Field(alias="layers")
    """Trainable tensors."""
    buffers: tuple[str, ...] = ()
    """Floating-point state that is not trained, such as BatchNorm's statistics."""
    integer_buffers: tuple[str, ...] = Field(default=(), alias="counters")
    """Integer and boolean state."""
    tied_weights: tuple[tuple[str, str], ...] = Field(default=(), alias="ties")
    """Pairs of an alias and the name of the tensor whose storage it shares."""

    @property
    def averaged(self) -> tuple[str, ...]:
        """The tensors whose changes are averaged: the parameters, then the buffers."""
        return self.parameters + self.buffers

    @property
    def layers(self) -> tuple[str, ...]:
        """`parameters` under its stored name, which users' defences read through `Candidates.layout`."""
        return self.parameters

    def get_frozen_names(self, model: Weights) -> set[str]:
        """Return the names of the tensors of `model` that have no role in this layout."""
        return model.keys() - {*self.averaged, *self.integer_buffers, *(alias for alias, _ in self.tied_weights)}

    def to_bytes(self) -> bytes:
        """Return the JSON whose digest the job spec records. It holds no floats, and pydantic does not print it."""
        return json.dumps(self.model_dump(), separators=(",", ":"), ensure_ascii=False).encode()


class _HeaderEntry(BaseModel, strict=True):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


class _Header(BaseModel, extra="allow"):
    __pydantic_extra__: dict[str, _HeaderEntry]
    metadata: dict[str, str] | None = Field(None, alias="__metadata__")


DIGEST_PATTERN = r"^[0-9a-f]{64}$"
"""Matches the result of `compute_digest`."""


def compute_digest(*chunks: BytesLike) -> str:
    """Return the SHA-256 digest, in hex, of the concatenated `chunks`."""
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def to_bytes(weights: Weights) -> bytes:
    """Return the safetensors file of `weights`."""
    return b"".join(to_chunks(weights))


def to_chunks(weights: Weights) -> list[BytesLike]:
    """Return the bytes that the safetensors library writes, as chunks that share the tensors' memory."""
    arrays = {name: np.asarray(tensor, tensor.dtype.name, order="C") for name, tensor in weights.items()}
    header, end, order = {}, 0, list(_CODE_BY_DTYPE)
    for name, array in sorted(arrays.items(), key=lambda item: (order.index(item[1].dtype.name), item[0])):
        span = end, (end := end + array.nbytes)
        header[name] = {"dtype": _CODE_BY_DTYPE[array.dtype.name], "shape": array.shape, "data_offsets": span}
    header_json = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    header_json += b" " * (-len(header_json) % 8)
    return [
        len(header_json).to_bytes(8, "little") + header_json,
        *(arrays[name].reshape(-1).view(np.uint8).data for name in header),
    ]


def from_bytes(content: BytesLike) -> dict[str, Array]:
    """Parse a safetensors file, or raise MalformedError.

    The tensors share the memory of `content` if it is writable, as a mapped file is, and otherwise that of one copy.
    """
    try:
        buffer = memoryview(content)
        start = 8 + int.from_bytes(buffer[:8], "little")
        if start > min(len(buffer), _MAX_HEADER_BYTES):
            raise ValueError("its header is too long")
        entries = _Header.model_validate_json(bytes(buffer[8:start])).model_extra or {}
        data, tensors, end = np.frombuffer(bytearray(buffer) if buffer.readonly else buffer, np.uint8)[start:], {}, 0
        for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
            if entry.data_offsets[0] != end or not end <= entry.data_offsets[1]:
                raise ValueError("its tensors overlap, or leave a gap")
            tensors[name] = (
                data[end : (end := entry.data_offsets[1])].view(_get_dtype(entry.dtype)).reshape(entry.shape)
            )
        if end != len(data):
            raise ValueError("it does not end with its last tensor")
    except (KeyError, ValueError, OverflowError) as error:
        raise MalformedError(Reason(ReasonCode.NOT_SAFETENSORS)) from error
    return tensors


def _get_dtype(code: str) -> np.dtype[Any]:
    if code == "BF16":
        importlib.import_module("ml_dtypes")  # registers the dtype with NumPy; deferred because it takes 0.3 s
    return np.dtype(_DTYPE_BY_CODE[code])


def is_bfloat16(tensor: Array) -> bool:
    """Return whether the dtype is bfloat16. It tests the type's name, to avoid importing `ml_dtypes`."""
    return tensor.dtype.type.__name__ == "bfloat16"


def flatten_tensor(tensor: Array) -> Array:
    """Return the tensor's values as a flat array, in which a complex value is two real ones."""
    row = tensor.reshape(-1)
    return row.view(row.real.dtype) if row.dtype.kind == "c" else row


def find_mismatch(actual: Weights, expected: Mapping[str, TensorType]) -> Reason | None:
    """Return the first difference between `actual` and the `expected` names, shapes and dtypes, or None."""
    for name, (shape, dtype) in expected.items():
        if name not in actual:
            return Reason(ReasonCode.MISSING_TENSOR, name)
        if (actual[name].shape, actual[name].dtype) != (shape, dtype):
            actual_type = f"{actual[name].dtype}{list(actual[name].shape)}"
            return Reason(ReasonCode.WRONG_TENSOR_TYPE, name, actual_type, f"{dtype}{list(shape)}")
    if extra := actual.keys() - expected.keys():
        return Reason(ReasonCode.EXTRA_TENSOR, min(extra))
    return None
