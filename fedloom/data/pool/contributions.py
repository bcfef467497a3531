"""Selecting a client's pool contribution, and merging the contributions into the pool."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedloom.common.reasons import Reason, ReasonCode
from fedloom.data.pool.trimming import trim_contributions
from fedloom.data.samples import Samples, SampleSchema, hash_samples
from fedloom.job import BaseJob, PoolSettings
from fedloom.tensors import weights
from fedloom.tensors.weights import Array, MalformedError

MAX_POOL_BYTES = 2 << 30
MAX_CONTRIBUTION_BYTES = 256 << 20


@dataclass(frozen=True)
class Contribution:
    """Shared samples: one client's contribution, or the whole pool. `labels` is None unless `pool.labels` is set."""

    inputs: Array
    labels: Array | None

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(self.inputs[rows], None if self.labels is None else self.labels[rows])

    def to_bytes(self) -> bytes:
        """Serialise the samples as a safetensors file."""
        return weights.to_bytes({"inputs": self.inputs} | ({} if self.labels is None else {"labels": self.labels}))

    @classmethod
    def from_bytes(cls, content: bytes, schema: SampleSchema, settings: PoolSettings) -> Self:
        """Parse a safetensors file. Raise `MalformedError` unless it matches `schema` and `settings.labels`."""
        tensors = weights.from_bytes(content)
        if tensors.keys() != ({"inputs", "labels"} if settings.labels else {"inputs"}):
            code = ReasonCode.NOT_LABELLED_SAMPLES if settings.labels else ReasonCode.NOT_UNLABELLED_SAMPLES
            raise MalformedError(Reason(code))
        contribution = cls(tensors["inputs"], tensors.get("labels"))
        if mismatch := schema.find_mismatch(contribution.inputs, contribution.labels):
            raise MalformedError(mismatch)
        return contribution


def select_contribution(local_samples: Samples, settings: PoolSettings, ranks: Array | None = None) -> Contribution:
    """Return the fraction `settings.alpha` of the samples, rounded down: those with the lowest `ranks`.

    If `ranks` do not depend on the job, several jobs together obtain no more than the one with the largest α. The
    default is the hashes of the inputs, for an experiment, whose clients have no data but these samples.
    """
    count = math.floor(round(settings.alpha * len(local_samples), 6))
    ranks = hash_samples(local_samples.inputs) if ranks is None else ranks
    selected = local_samples[np.argsort(ranks, kind="stable")[:count]]
    return Contribution(selected.inputs, selected.labels if settings.labels else None)


def get_max_contribution_bytes(job: BaseJob) -> int:
    """Return the size limit of one client's contribution, which keeps the pool within `MAX_POOL_BYTES`."""
    return min(MAX_CONTRIBUTION_BYTES, MAX_POOL_BYTES // job.client_count)


def check_contribution_size(contribution: Contribution, job: BaseJob) -> Reason | None:
    """Return the reason to withhold `contribution` if it is empty or too large, else None."""
    sample_count, max_bytes = len(contribution), get_max_contribution_bytes(job)
    if not sample_count:
        return Reason(ReasonCode.EMPTY_CONTRIBUTION)
    if contribution.inputs.nbytes + 8 * sample_count > max_bytes or sample_count > job.federation.max_samples:
        return Reason(ReasonCode.OVERSIZED_CONTRIBUTION, max_bytes)
    return None


def merge_contributions(
    contributions: Sequence[Contribution], schema: SampleSchema, settings: PoolSettings
) -> Contribution:
    """Return the pool made of `contributions`, which are in client-index order.

    The pool is deduplicated and sorted by hash, so it does not reveal which client contributed a sample.
    """
    input_arrays: Sequence[Array] = [contribution.inputs for contribution in contributions]
    label_arrays = [contribution.labels for contribution in contributions if contribution.labels is not None]
    if not settings.labels:
        input_arrays = trim_contributions(input_arrays)
    inputs = np.concatenate([np.empty((0, *schema.shape), schema.dtype), *input_arrays])
    labels = np.concatenate([np.empty(0, np.int64), *label_arrays]) if settings.labels else None
    return Contribution(inputs, labels)[np.unique(hash_samples(inputs), return_index=True)[1]]
