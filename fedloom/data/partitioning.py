"""Partitioning a dataset's rows among clients. The partitions are disjoint, and none is empty."""

import heapq
from itertools import islice

import numpy as np

from fedloom.common.errors import UserError
from fedloom.job import DataSettings
from fedloom.tensors.weights import Array


def partition_rows(settings: DataSettings, labels: Array, rng: np.random.Generator) -> list[Array]:
    """Return each client's row indices. A client with n portions gets the rows of n single-portion clients."""
    portions = [*settings.portions, *[1] * (settings.clients - len(settings.portions))]
    parts = iter(_partition_portions(settings, sum(portions), labels, rng))
    return [np.concatenate(list(islice(parts, count))) for count in portions]


def _partition_portions(
    settings: DataSettings, client_count: int, labels: Array, rng: np.random.Generator
) -> list[Array]:
    if client_count * (settings.samples_per_client or 1) > len(labels):
        raise UserError(
            f"{settings.clients} clients need {client_count * (settings.samples_per_client or 1):,} samples, but the "
            f"training set has {len(labels):,}. Lower data.clients or data.samples_per_client."
        )
    rows = rng.permutation(len(labels))
    if settings.beta:
        return _partition_by_beta(settings.beta, client_count, settings.samples_per_client, labels, rows)
    if settings.samples_per_client:
        rows = rows[: client_count * settings.samples_per_client]
    if settings.dirichlet:
        return _partition_by_dirichlet(settings.dirichlet, client_count, labels, rows, rng)
    return np.array_split(rows, client_count)


def assign_by_class_distribution(labels: Array, class_counts: Array) -> Array:
    """Return an owner index for each of `labels`, dividing each class in proportion to `class_counts[owner, class]`.

    A class that no owner has is divided in proportion to the owners' total counts.
    """
    owners = np.zeros(len(labels), np.int64)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        counts = class_counts[:, label] if class_counts[:, label].any() else class_counts.sum(axis=1)
        owners[rows] = np.searchsorted(np.cumsum(counts) * len(rows), np.arange(len(rows)) * counts.sum(), "right")
    return owners


def _partition_by_beta(
    beta: float, client_count: int, samples_per_client: int | None, labels: Array, rows: Array
) -> list[Array]:
    """Give client i a fraction `beta` of samples from class i modulo the class count, and the rest from all classes."""
    classes, class_counts = np.unique(labels, return_counts=True)
    clients_per_class = np.bincount(np.arange(client_count) % len(classes))
    max_primary_count = int((class_counts[: len(clients_per_class)] // clients_per_class).min())
    max_samples_per_client = min(len(labels) // client_count, int(max_primary_count / beta))
    samples_per_client = samples_per_client or max(max_samples_per_client, 1)
    primary_count = round(beta * samples_per_client)
    if primary_count > max_primary_count:
        raise UserError(
            f"At data.beta = {beta} each client needs {primary_count:,} samples of its own class, but the rarest has "
            f"{max_primary_count:,} for each. Set data.samples_per_client to at most {max_samples_per_client:,}, "
            "or lower data.clients."
        )
    rows_by_class = [rows[labels[rows] == class_index] for class_index in classes]
    class_slots = (divmod(client_index, len(classes)) for client_index in range(client_count))
    primary_rows = [
        rows_by_class[class_index][slot * primary_count : (slot + 1) * primary_count]
        for slot, class_index in class_slots
    ]
    remaining_rows = _interleave_classes(
        rows[~np.isin(rows, np.concatenate(primary_rows))], labels, class_counts, classes
    )
    other_count = samples_per_client - primary_count
    return [
        np.concatenate([client_rows, remaining_rows[client_index * other_count : (client_index + 1) * other_count]])
        for client_index, client_rows in enumerate(primary_rows)
    ]


def _interleave_classes(rows: Array, labels: Array, class_counts: Array, classes: Array) -> Array:
    """Order `rows` so that every prefix has the proportions of `class_counts`, until a class is exhausted."""
    relative_ranks = np.empty(len(rows))
    for label, class_count in zip(classes, class_counts, strict=True):
        in_class = labels[rows] == label
        relative_ranks[in_class] = (np.arange(in_class.sum()) + 0.5) / class_count
    ordered: Array = rows[np.argsort(relative_ranks, kind="stable")]
    return ordered


def _partition_by_dirichlet(
    concentration: float, client_count: int, labels: Array, rows: Array, rng: np.random.Generator
) -> list[Array]:
    """Divide each class in proportions sampled from a Dirichlet distribution, so partition sizes vary too.

    An empty partition takes one row from the largest.
    """
    partitions: list[list[int]] = [[] for _ in range(client_count)]
    for label in np.unique(labels[rows]):
        class_rows = rows[labels[rows] == label]
        owners = rng.choice(client_count, len(class_rows), p=rng.dirichlet(np.full(client_count, concentration)))
        for row, owner in zip(class_rows.tolist(), owners.tolist(), strict=True):
            partitions[owner].append(row)
    size_heap = [(-len(partition), client_index) for client_index, partition in enumerate(partitions)]
    heapq.heapify(size_heap)
    for partition in partitions:
        if not partition:
            negated_size, donor = size_heap[0]
            partition.append(partitions[donor].pop())
            heapq.heapreplace(size_heap, (negated_size + 1, donor))
    return [np.array(partition) for partition in partitions]
