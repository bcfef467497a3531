"""Labelled samples, and the schema that a job's samples must match."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from fedloom.common.config import Settings
from fedloom.common.reasons import Reason, ReasonCode
from fedloom.data.tokenisation import IGNORED_LABEL, encode_words
from fedloom.job.data import MAX_CLASSES, InputType
from fedloom.job.table import TableSchema
from fedloom.tensors import weights
from fedloom.tensors.weights import Array

MAX_SAMPLE_VALUES = 1 << 24


@dataclass(frozen=True)
class Samples:
    """Inputs and labels in memory, with one sample per row."""

    inputs: Array
    """Images are channels-first. uint8 values are pixels, which a model receives scaled to the range 0 to 1."""
    labels: Array
    """A class index or regression target per sample. For text, the next token at each position of the sequence."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(self.inputs[rows], self.labels[rows])

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        """Join the rows of `parts`, in order."""
        return cls(np.concatenate([part.inputs for part in parts]), np.concatenate([part.labels for part in parts]))

    def to_bytes(self) -> bytes:
        """Serialise as a safetensors file with the tensors `inputs` and `labels`."""
        return weights.to_bytes({"inputs": self.inputs, "labels": self.labels})


@dataclass(frozen=True)
class LazyDataset:
    """A training or test set whose inputs are decoded on demand, since a job often uses only a fraction of them."""

    labels: Array
    load_inputs: Callable[[Array], Array]
    """Returns the inputs of the given row indices."""
    hash_raw_rows: Callable[[Array], Array] | None = None
    """Returns a digest of each given row as it is stored. None if the inputs do not depend on the job."""

    @classmethod
    def from_samples(cls, samples: Samples) -> Self:
        """Wrap samples that are already in memory."""
        return cls(samples.labels, samples.inputs.__getitem__)

    def __len__(self) -> int:
        return len(self.labels)

    def load_samples(self, rows: Array | None = None) -> Samples:
        """Decode the samples at the indices `rows`, or all samples by default."""
        rows = np.arange(len(self)) if rows is None else rows
        return Samples(self.load_inputs(rows), self.labels[rows])

    def compute_row_digests(self, rows: Array | None = None) -> Array:
        """Return a digest that no job can influence for each of `rows`, or for all rows by default."""
        rows = np.arange(len(self)) if rows is None else rows
        return self.hash_raw_rows(rows) if self.hash_raw_rows else hash_samples(self.load_inputs(rows))

    def select_rows(self, rows: Array) -> Self:
        """Return the subset at the indices `rows`, without decoding it."""
        return type(self)(
            self.labels[rows],
            lambda subset_rows: self.load_inputs(rows[subset_rows]),
            lambda subset_rows: self.compute_row_digests(rows[subset_rows]),
        )

    def split_holdout(self, test_fraction: float, rng: np.random.Generator | None) -> tuple[Self, Self]:
        """Split into a non-empty training set and a test set of `test_fraction` of the rows.

        The test rows are sampled with `rng`, or are the last rows if `rng` is None.
        """
        rows = rng.permutation(len(self)) if rng else np.arange(len(self))
        train_count = max(1, round(len(self) * (1 - test_fraction)))
        return self.select_rows(np.sort(rows[:train_count])), self.select_rows(np.sort(rows[train_count:]))


class SampleSchema(Settings):
    """The shape, type and label space of a job's samples."""

    shape: tuple[Annotated[int, Field(ge=1)], ...]
    dtype: InputType
    class_count: Annotated[int, Field(ge=1, le=MAX_CLASSES)] = Field(alias="classes")
    """1 for regression and for next-word prediction."""
    class_names: tuple[str, ...] = ()
    table: TableSchema | None = None
    vocabulary_size: Annotated[int, Field(ge=0, le=50_000)] = Field(default=0, alias="words")
    """0 unless the task is next-word prediction."""
    vocabulary: tuple[str, ...] = Field(default=(), exclude=True, repr=False)
    """The words by token index. They come from members' text, so they are never serialised to the ledger."""

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        if math.prod(self.shape) > MAX_SAMPLE_VALUES:
            raise ValueError(f"a sample has more than {MAX_SAMPLE_VALUES:,} values. Make it smaller.")
        if self.class_names and len(self.class_names) != self.class_count:
            raise ValueError("there must be one name for each class.")
        return self

    @property
    def is_regression(self) -> bool:
        """Whether the label is a continuous value."""
        return self.class_count == 1 and not self.vocabulary_size

    @property
    def class_labels(self) -> tuple[str, ...]:
        """The display name of each class: its name in the job, or else its index."""
        return (
            self.class_names
            or (self.table and self.table.label.class_names)
            or tuple(map(str, range(self.class_count)))
        )

    @property
    def label_scale(self) -> tuple[float, float]:
        """The (offset, factor) that convert a regression model's output to a prediction: offset + factor × output."""
        return self.table.label.scale if self.table else (0.0, 1.0)

    def encode_text(self, text: str) -> list[int]:
        """Convert `text` to token indices in `vocabulary`."""
        return encode_words(text, self.vocabulary)

    def find_mismatch(self, inputs: Array, labels: Array | None) -> Reason | None:
        """Return the reason that `inputs` and `labels` do not match this schema, or None if they match.

        With `labels` None, only the inputs are checked. Pool ballots store these reasons on the ledger.
        """
        if inputs.ndim == 0 or (inputs.shape[1:], inputs.dtype.name) != (self.shape, self.dtype):
            actual_type = f"{inputs.dtype}{list(inputs.shape[1:])!s:.60}"
            return Reason(ReasonCode.WRONG_SAMPLE_TYPE, actual_type, f"{self.dtype}{list(self.shape)}")
        if inputs.dtype.kind == "f" and not np.isfinite(inputs).all():
            return Reason(ReasonCode.NON_FINITE_SAMPLE)
        if self.vocabulary_size and ((inputs < 0) | (inputs >= self.vocabulary_size)).any():
            return Reason(ReasonCode.WORD_OUT_OF_RANGE, self.vocabulary_size - 1)
        if labels is None:
            return None
        dtype = "float32" if self.is_regression else "int64"
        if (labels.shape, labels.dtype.name) != (inputs.shape if self.vocabulary_size else inputs.shape[:1], dtype):
            return Reason(
                ReasonCode.WRONG_WORD_LABEL_TYPE if self.vocabulary_size else ReasonCode.WRONG_LABEL_TYPE, dtype
            )
        if self.is_regression:
            return None if np.isfinite(labels).all() else Reason(ReasonCode.NON_FINITE_LABEL)
        checked_labels, limit = (
            (labels[labels != IGNORED_LABEL], self.vocabulary_size)
            if self.vocabulary_size
            else (labels, self.class_count)
        )
        is_out_of_range = ((checked_labels < 0) | (checked_labels >= limit)).any()
        return Reason(ReasonCode.LABEL_OUT_OF_RANGE, limit - 1) if is_out_of_range else None


def hash_samples(inputs: Array) -> Array:
    """Return the SHA-256 of each sample's bytes, as an array of 32-byte strings."""
    return np.array([hashlib.sha256(sample.tobytes()).digest() for sample in inputs], "S32")
