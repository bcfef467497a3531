"""The limits on a job's specification, beyond those of each setting's type. `docs/trust.md` gives the reasons.

A proposer can write any JSON to the ledger, so every reader of a proposal applies them.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fedloom.common.errors import UserError
from fedloom.data.job_schema import build_schema
from fedloom.data.samples import SampleSchema
from fedloom.job.data import MODELS, DataSettings

if TYPE_CHECKING:
    from fedloom.protocol.job_spec import JobSpec

MIN_APPROVED_RULES_VERSION = 2
"""Older jobs are exempt from the limits, so that they can finish. No gateway approves another."""
MAX_DEADLINE_SECONDS = 7 * 24 * 3600
MAX_STEPS = 1_000_000
MIN_FLD_THRESHOLD, MAX_FLD_THRESHOLD = 1, 10
MAX_SAMPLE_DIMENSIONS = 8
MAX_SEQUENCE_SCORES = 1 << 25
"""The limit on a text sample's length times the vocabulary's size, which is the size of a model's output."""
MAX_BUILT_IN_MODEL_BYTES = 1 << 30
MAX_BUILT_IN_SAMPLE_VALUES = 1 << 22
"""The proposer's sample shape sizes a built-in model and its activations. Any other model is the operator's code."""


def check_job_limits(job_spec: "JobSpec") -> None:
    """Raise UserError if `job_spec` exceeds a limit that applies to its rules version."""
    if job_spec.rules_version >= MIN_APPROVED_RULES_VERSION and (violation := next(_find_violations(job_spec), None)):
        raise UserError(violation)


def check_invited_node_count(job_spec: "JobSpec", node_count: int) -> None:
    """Raise UserError unless the spec's `clients`, which determines a round's size, is the invited `node_count`."""
    if job_spec.rules_version >= MIN_APPROVED_RULES_VERSION and job_spec.client_count != node_count:
        raise UserError(f"clients is {job_spec.client_count:,}, but the job invites {node_count:,} nodes.")


def find_rules_version_error(rules_version: int) -> str:
    """Return why a job with `rules_version` must not be approved, or "" if it may be."""
    if rules_version >= MIN_APPROVED_RULES_VERSION:
        return ""
    return (
        f"The job names rules version {rules_version}, under which its proposer can steer it. Decline it, and ask the "
        "proposer to upgrade Fedloom and propose it again under a new name."
    )


def _find_violations(job_spec: "JobSpec") -> Iterator[str]:
    defence = job_spec.defence
    if job_spec.start is None:
        yield 'start is missing. It must be "seed" or "uploaded".'
    if job_spec.federation.deadline > MAX_DEADLINE_SECONDS:
        yield f"federation.deadline lets one silent node stall the job. Set it to at most {MAX_DEADLINE_SECONDS:,}."
    if (job_spec.train.steps or 0) > MAX_STEPS:
        yield f"train.steps is above the limit for a job on a ledger. Set it to at most {MAX_STEPS:,}."
    if defence.spec.uses_detector and not MIN_FLD_THRESHOLD <= defence.threshold <= MAX_FLD_THRESHOLD:
        yield (
            f"defence.threshold = {defence.threshold:g} rejects most updates, or none. On a ledger, set it from "
            f"{MIN_FLD_THRESHOLD} to {MAX_FLD_THRESHOLD}."
        )
    if defence.spec.uses_attacker_count and defence.attackers == 0:
        yield f'defence.attackers = 0 disables {defence.name}. On a ledger, remove it, or set defence.name = "none".'
    yield from _find_schema_violations(job_spec.sample_schema)
    if job_spec.model_name in MODELS:
        if job_spec.model_bytes > MAX_BUILT_IN_MODEL_BYTES:
            yield f"A built-in model has at most {MAX_BUILT_IN_MODEL_BYTES:,} bytes. Use smaller samples, or your own."
        if math.prod(job_spec.sample_schema.shape) > MAX_BUILT_IN_SAMPLE_VALUES:
            yield f"A built-in model takes at most {MAX_BUILT_IN_SAMPLE_VALUES:,} values a sample. Reduce data.shape."


def _find_schema_violations(schema: SampleSchema) -> Iterator[str]:
    if len(schema.shape) > MAX_SAMPLE_DIMENSIONS:
        yield f"A sample has at most {MAX_SAMPLE_DIMENSIONS} dimensions. Shorten data.shape."
    if math.prod(schema.shape) * schema.vocabulary_size > MAX_SEQUENCE_SCORES:
        yield f"data.sequence_length × data.vocabulary is above {MAX_SEQUENCE_SCORES:,}. Lower one of them."
    if schema.table and schema != build_schema(DataSettings(dataset="table", table=schema.table)):
        yield "The samples' shape, type or classes are not those that the table's columns give."
