"""Loading a job file's dataset, and partitioning it into the clients' training sets and one test set."""

from dataclasses import dataclass

import numpy as np

from fedloom.common.config import validate_settings
from fedloom.common.errors import UserError
from fedloom.data import image_decoder, image_directory, text
from fedloom.data.datasets import open_dataset
from fedloom.data.job_schema import build_schema, check_task_settings
from fedloom.data.partitioning import partition_rows
from fedloom.data.samples import LazyDataset, Samples, SampleSchema
from fedloom.data.sources import open_path
from fedloom.job import DataSettings, Job
from fedloom.job.client_sampling import derive_seed
from fedloom.job.data import MAX_CLASSES
from fedloom.tensors.weights import Array

_FILE_DATASETS = ("text", "table", "images")
"""The values of `data.dataset` that read the user's files."""

_TrainTestPair = tuple[LazyDataset, LazyDataset]


@dataclass(frozen=True)
class PartitionedDataset:
    """An experiment's samples, in memory."""

    schema: SampleSchema
    clients: list[Samples]
    """Each client's training samples."""
    test: Samples
    test_origins: Array | None
    """The index of the client that each test sample came from, if each client has its own file or text author."""


def load_partitioned_dataset(job: Job) -> PartitionedDataset:
    """Load and partition the job's dataset. The result depends only on the data, the settings and the job's seed."""
    settings, rng = job.data, np.random.default_rng(derive_seed(job, "split"))
    schema, pairs = _open_files(settings, rng) if settings.dataset in _FILE_DATASETS else _open_presplit_dataset(job)
    check_task_settings(job, schema)
    if is_prepartitioned := bool(settings.files or schema.vocabulary_size):
        clients = [train.load_samples(_sample_rows(len(train), settings.samples_per_client, rng)) for train, _ in pairs]
    else:
        train = pairs[0][0]
        clients = [train.load_samples(rows) for rows in partition_rows(settings, train.labels, rng)]
    test, test_origins = _load_test_set([test for _, test in pairs], settings.test_samples, rng)
    for samples in (*clients, test):
        if mismatch := schema.find_mismatch(samples.inputs, samples.labels):
            raise UserError(f"{settings.dataset}: {mismatch}. Make all samples finite, with one shape and dtype.")
    return PartitionedDataset(schema, clients, test, test_origins if is_prepartitioned else None)


def _load_test_set(
    datasets: list[LazyDataset], max_count: int | None, rng: np.random.Generator
) -> tuple[Samples, Array]:
    """Sample up to `max_count` rows from the union of `datasets`. Also return the index of each row's dataset."""
    sizes = [len(dataset) for dataset in datasets]
    if not sum(sizes):
        raise UserError("There are too few samples to hold any out for testing. Add some, or raise data.test_share.")
    rows = _sample_rows(sum(sizes), max_count, rng)
    origins, offsets = np.repeat(np.arange(len(datasets)), sizes)[rows], np.cumsum([0, *sizes])
    chunks = [datasets[index].load_samples(rows[origins == index] - offsets[index]) for index in np.unique(origins)]
    return Samples.from_parts(chunks), origins


def _sample_rows(row_count: int, max_count: int | None, rng: np.random.Generator) -> Array:
    return np.sort(rng.permutation(row_count)[:max_count])


def _open_files(settings: DataSettings, rng: np.random.Generator) -> tuple[SampleSchema, list[_TrainTestPair]]:
    """Open the user's files: one pair for each path, or for each author of a text dataset."""
    if not (settings.path or settings.files):
        raise UserError(f"data.path is missing. Name the file or directory that holds the {settings.dataset}.")
    if settings.dataset == "text":
        schema, authors = text.load_text_dataset(settings, settings.paths[0])
        return schema, [LazyDataset.from_samples(posts).split_holdout(settings.test_share, None) for posts in authors]
    if settings.dataset == "images":
        settings = _infer_image_settings(settings)
    schema = build_schema(settings)
    sources = (open_path(path, schema) for path in settings.paths)
    return schema, [
        (source.train, source.test) if source.test else source.train.split_holdout(settings.test_share, rng)
        for source in sources
    ]


def _infer_image_settings(settings: DataSettings) -> DataSettings:
    """Fill in `classes` from the directory names and `shape` from the first image, where they are not set."""
    classes, shape = settings.classes or image_directory.find_class_names(settings.paths), settings.shape
    if not shape:
        train_directory = image_directory.find_split_directories(settings.paths[0])[0]
        shape = image_decoder.infer_image_shape(image_directory.list_labelled_images(train_directory, classes)[0][0])
    values = {**dict(settings), "classes": classes, "shape": shape}
    return validate_settings(DataSettings, values, str(settings.paths[0]))


def _open_presplit_dataset(job: Job) -> tuple[SampleSchema, list[_TrainTestPair]]:
    """Open a built-in or `module:function` dataset, which has its own test set. Infer the unset parts of its schema."""
    settings = job.data
    train, test = open_dataset(settings, job.model.is_regression)
    labels, first_input = np.concatenate([train.labels, test.labels]), train.load_samples(np.arange(1)).inputs
    has_classes = labels.dtype.kind == "i"
    if has_classes and not 0 <= labels.min() <= labels.max() < MAX_CLASSES:
        raise UserError(f"{settings.dataset} needs classes numbered from 0 to {MAX_CLASSES - 1}.")
    schema_values = {
        "shape": settings.shape or first_input.shape[1:],
        "dtype": settings.dtype or first_input.dtype.name,
        "classes": max(len(settings.classes) or int(labels.max()) + 1, 2) if has_classes else 1,
        "class_names": settings.classes,
    }
    return validate_settings(SampleSchema, schema_values, settings.dataset), [(train, test)]
