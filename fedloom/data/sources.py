"""Reading a member's own samples from the `DataSource` in its configuration."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedloom.common.errors import UserError
from fedloom.data import custom, image_decoder, image_directory
from fedloom.data.column_access import read_allowed_table
from fedloom.data.samples import LazyDataset, Samples, SampleSchema
from fedloom.data.table_encoder import TableEncoder
from fedloom.job.source import DataSource
from fedloom.tensors import weights
from fedloom.tensors.weights import Array


@dataclass(frozen=True)
class OpenedSource:
    """The datasets at one path or function, and warnings for the data's owner."""

    train: LazyDataset
    test: LazyDataset | None = None
    """None unless the source has its own test split."""
    warnings: list[str] = field(default_factory=list)


def open_path(path: Path, schema: SampleSchema) -> OpenedSource:
    """Open `path` as a safetensors file, a table or an image directory, according to its suffix and `schema`."""
    if path.suffix == ".safetensors":
        tensors = read_tensors(path, "inputs", "labels")
        _check_samples(path, schema, *tensors)
        return OpenedSource(LazyDataset.from_samples(Samples(*tensors)))
    if schema.table:
        return _encode_table(TableEncoder(path, schema.table))
    if not image_decoder.is_image_schema(schema):
        raise UserError(f"{path} does not fit the job, which has no table or images. Use a function or safetensors.")
    train, *test = (
        image_decoder.build_lazy_dataset(
            image_directory.list_labelled_images(directory, schema.class_labels), schema.shape
        )
        for directory in image_directory.find_split_directories(path)
    )
    return OpenedSource(train, test[0] if test else None)


def open_source(source: DataSource, schema: SampleSchema, *, held_out: bool = False) -> tuple[LazyDataset, list[str]]:
    """Return the training samples of `source`, or its test samples if `held_out`, and warnings for their owner.

    `source.hold_out` splits the training data with a fixed seed, so a node and its aggregator get disjoint rows.
    Without it or a test split, the test samples are the training samples.
    """
    if source.is_table and schema.table:
        opened = _encode_table(TableEncoder(read_allowed_table(source, schema.table), schema.table))
    elif source.path:
        opened = open_path(source.path, schema)
    else:
        train, *test = map(
            LazyDataset.from_samples, custom.load_custom_dataset(str(source.function), schema.is_regression)
        )
        opened = OpenedSource(train, test[0] if test else None)
    splits = opened.train, opened.train if opened.test is None else opened.test
    if source.hold_out:
        splits = opened.train.split_holdout(source.hold_out, np.random.default_rng(0))
    return splits[held_out], opened.warnings


def load_checked_samples(dataset: LazyDataset, source: DataSource, schema: SampleSchema) -> Samples:
    """Decode `dataset`, which is from `source`. Raise `UserError` unless its samples match `schema`."""
    samples = dataset.load_samples()
    if samples.inputs.dtype.kind == np.dtype(schema.dtype).kind == "f":
        samples = Samples(samples.inputs.astype(schema.dtype, copy=False), samples.labels)
    _check_samples(source, schema, samples.inputs, samples.labels)
    return samples


def read_source(source: DataSource, schema: SampleSchema, *, held_out: bool = False) -> tuple[Samples, list[str]]:
    """Return the result of `open_source` with its samples decoded and checked."""
    dataset, warnings = open_source(source, schema, held_out=held_out)
    return load_checked_samples(dataset, source, schema), warnings


def read_held_out(source: DataSource, schema: SampleSchema) -> Samples:
    """Return the test samples of `source`."""
    return read_source(source, schema, held_out=True)[0]


def read_tensors(path: Path, *names: str) -> list[Array]:
    """Return the tensors `names` from the safetensors file at `path`."""
    try:
        tensors = weights.from_bytes(path.read_bytes())
        return [tensors[name] for name in names]
    except (OSError, KeyError, weights.MalformedError) as error:
        raise UserError(f"Cannot read {path} ({error}). Use a safetensors file of {' and '.join(names)}.") from error


def _encode_table(encoder: TableEncoder) -> OpenedSource:
    samples = encoder.encode_samples()
    dataset = LazyDataset(samples.labels, samples.inputs.__getitem__, encoder.raw_table.hash_rows)
    return OpenedSource(dataset, warnings=encoder.warnings)


def _check_samples(source: object, schema: SampleSchema, inputs: Array, labels: Array) -> None:
    if mismatch := schema.find_mismatch(inputs, labels):
        raise UserError(f"{source} does not fit the job: {mismatch}. Specify the data that the job was made for.")
