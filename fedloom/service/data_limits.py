"""The limits that a member's configuration puts on a job's use of its data. The services and `check` share them."""

import hmac
import math
from functools import cached_property

import numpy as np

from fedloom.common.errors import UserError
from fedloom.common.formatting import format_count
from fedloom.common.reasons import Reason, ReasonCode
from fedloom.data.column_access import has_label_feature, require_allowed_columns
from fedloom.data.pool.contributions import Contribution, check_contribution_size, select_contribution
from fedloom.data.sources import load_checked_samples, open_source
from fedloom.data.tokenisation import IGNORED_LABEL
from fedloom.job import TrainSettings
from fedloom.protocol.job_spec import JobSpec
from fedloom.service.config import AggregatorConfig, NodeConfig, NodeEntry
from fedloom.tensors.weights import Array
from fedloom.training import devices
from fedloom.training.batch_minimum import BatchMinimum

MAX_CLASS_WEIGHT_RATIO = 100
"""Beyond this ratio between two non-zero class weights, one sample of a rare class would be a batch's whole loss."""


def check_table_sources(config: NodeConfig | AggregatorConfig, job_spec: JobSpec | None = None) -> None:
    """Raise `UserError` if a table in `config` lacks `allowed_columns`, or if `job_spec` names another column."""
    sources = sorted(config.list_sources(), key=lambda entry: not job_spec or entry[0] != job_spec.dataset_name)
    for dataset_name, key, source in sources:
        is_used = job_spec is not None and dataset_name == job_spec.dataset_name
        require_allowed_columns(source, job_spec.sample_schema.table if job_spec and is_used else None, key)


class NodeDataset:
    """A node's training samples for one job, and what the node's limits let the job do with them."""

    def __init__(self, node: NodeEntry, node_name: str, job_spec: JobSpec) -> None:
        """Read the node's data. Raise `UserError` if it does not fit the job, or if the node must refuse the job."""
        self._node, self._node_name, self._job_spec = node, node_name, job_spec
        self.source = node.get_source(job_spec.dataset_name, node_name)
        with devices.seed_generators(0, devices.select_device("cpu")):  # A function may shuffle or augment its samples.
            self._dataset, self.warnings = open_source(self.source, job_spec.sample_schema)
        self.samples = load_checked_samples(self._dataset, self.source, job_spec.sample_schema)
        if not self.samples:
            raise UserError(f"{self.source} contains no samples. Give {node_name} a dataset that is not empty.")
        self.batch_minimum = self._build_batch_minimum() if node.min_samples_per_update > 1 else None

    def select_contribution(self, secret: bytes) -> Contribution:
        """Return the node's pool contribution. The ranking depends on the raw rows and `secret`, never on the job.

        A table's row also holds its label and forbidden columns. Without `secret`, a member could guess their values,
        and test each guess against the knowledge that the row has a low hash.
        """
        ranks = self._row_digests
        if self.source.is_table:
            messages = (b"fedloom-pool-rank\n" + digest for digest in ranks.tolist())
            ranks = np.array([hmac.digest(secret, message, "sha256") for message in messages], "S32")
        return select_contribution(self.samples, self._job_spec.pool, ranks)

    def find_pool_refusal(self, contribution: Contribution) -> Reason | None:
        """Return why the node must not send `contribution`, or None. The reason is stored on the ledger."""
        pool, table = self._job_spec.pool, self._job_spec.sample_schema.table
        if self._node.budget:
            return Reason(ReasonCode.POOL_UNDER_BUDGET)
        if pool.alpha > self._node.max_alpha:
            return Reason(ReasonCode.ABOVE_MAX_ALPHA, pool.alpha, self._node.max_alpha)
        if table and not pool.labels and has_label_feature(self.source, table):
            return Reason(ReasonCode.LABEL_AS_FEATURE)
        return check_contribution_size(contribution, self._job_spec.to_job())

    @cached_property
    def _row_digests(self) -> Array:
        return self._dataset.compute_row_digests()

    def _build_batch_minimum(self) -> BatchMinimum:
        """Raise `UserError` unless both the data and the job's settings reach `min_samples_per_update`."""
        rows, min_count = self._find_rows_with_loss(), self._node.min_samples_per_update
        batch_minimum = BatchMinimum(min_count, rows, self._row_digests[rows])
        if batch_minimum.distinct_count < min_count:
            raise self._build_refusal(
                f"{self.source} gives it only {format_count(batch_minimum.distinct_count, 'distinct sample')}",
                "Add samples",
                batch_minimum.distinct_count,
            )
        train = self._job_spec.train
        if (sample_count := train.batch_size * _count_retained_steps(train, len(self.samples))) < min_count:
            raise self._build_refusal(
                f"an update would come from only {format_count(sample_count, 'sample')}",
                "Ask for a larger train.batch_size, more train.steps, or less weight_decay and proximal",
                sample_count,
            )
        return batch_minimum

    def _find_rows_with_loss(self) -> Array:
        """Return the indices of the samples that add to the loss: those with a class weight, or a word to predict."""
        labels, schema = self.samples.labels, self._job_spec.sample_schema
        if self._node.budget:  # A refusal that depends on the labels would disclose them outside the budget.
            return np.arange(len(labels))
        if schema.vocabulary_size:
            return np.flatnonzero((labels != IGNORED_LABEL).reshape(len(labels), -1).any(axis=1))
        if not 1 < len(self._job_spec.class_weights) == schema.class_count:
            return np.arange(len(labels))
        sample_weights = np.array(self._job_spec.class_weights, np.float32)[labels]
        rows = np.flatnonzero(sample_weights)
        if (sample_weights[rows] * MAX_CLASS_WEIGHT_RATIO < sample_weights.max()).any():
            raise self._build_refusal(
                f"model.class_weights differ more than {MAX_CLASS_WEIGHT_RATIO}-fold, so one sample could dominate",
                "Ask for closer weights",
            )
        return rows

    def _build_refusal(self, cause: str, remedy: str, sample_count: int = 1) -> UserError:
        return UserError(
            f"{self._node_name} refuses the job: {cause}, and its min_samples_per_update is "
            f"{self._node.min_samples_per_update}. {remedy}. Only if the job's members may read so few samples, set "
            f"min_samples_per_update = {max(sample_count, 1)}."
        )


def _count_retained_steps(train: TrainSettings, sample_count: int) -> int:
    """Return how many of a round's steps remain in its update. Each step decays the earlier ones by a factor."""
    step_count, decay = train.count_steps(sample_count), train.learning_rate * (train.weight_decay + train.proximal)
    return step_count if decay * step_count <= 1 else math.ceil(1 / decay)
