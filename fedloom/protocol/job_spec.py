"""A job's specification as the ledger stores it: names and numbers, without paths, code or attacks."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, PrivateAttr
from pydantic_core import from_json

from fedloom.aggregation import LATEST_RULES_VERSION, RULES
from fedloom.aggregation.secure.grouping import MAX_GRAM_BYTES, TensorGrouping
from fedloom.common.config import validate_settings
from fedloom.common.errors import UserError
from fedloom.common.formatting import replace_unprintable
from fedloom.data.pool.contributions import get_max_contribution_bytes
from fedloom.data.samples import SampleSchema
from fedloom.job import (
    SHARED_SETTINGS,
    AttackSettings,
    DefenceSettings,
    FederationSettings,
    Job,
    LedgerJob,
    PoolSettings,
    PrivacySettings,
    TrainSettings,
    is_function_reference,
)
from fedloom.job.data import LossSettings
from fedloom.job.defence import list_exact_defences
from fedloom.job.fields import Name
from fedloom.ledger.records import Invitation, JobProposal, PoolSpec
from fedloom.protocol.job_limits import check_invited_node_count, check_job_limits
from fedloom.tensors.weights import DIGEST_PATTERN, Layout, Weights, compute_digest

MAX_MODEL_BYTES = 16 << 30
MAX_NODES = 1000
MAX_SETTINGS_BYTES = 32 << 10


class JobSpec(LossSettings):
    """The settings that every organisation approves. Its JSON, by alias, is a proposal's `settings`."""

    format: Literal[1] = 1
    dataset_name: Name = Field(alias="dataset")
    model_name: Name = Field(alias="model")
    sample_schema: SampleSchema = Field(alias="samples")
    layout_digest: Annotated[str, Field(pattern=DIGEST_PATTERN)] = Field(alias="layout")
    """The digest of the model's `Layout`, which is stored beside the starting model."""
    model_bytes: Annotated[int, Field(ge=0, le=MAX_MODEL_BYTES)]
    start: Literal["seed", "uploaded"] | None = None
    """The origin of the initial model: "seed" if anyone with the model's code can rebuild it. Version 1 may omit it."""
    client_count: int = Field(alias="clients")
    seed: int
    rounds: int
    target_accuracy: float | None
    train: TrainSettings
    federation: FederationSettings
    pool: PoolSettings
    defence: DefenceSettings
    privacy: PrivacySettings = PrivacySettings()
    _rules_version: int = PrivateAttr(LATEST_RULES_VERSION)

    @classmethod
    def from_job(
        cls, job: Job, schema: SampleSchema, layout: Layout, initial_weights: Weights, model_name: str
    ) -> Self:
        """Return the spec of a new job. `model_name` is the public name that operators map to their own code."""
        _require_exact_defence(job.defence)
        _reject_paillier(job.privacy)
        if job.privacy.secret_shared:
            TensorGrouping(layout, initial_weights).check_model_size(job.clients_per_round)
        values = {
            "dataset": job.data.name or get_public_name(job.data.dataset),
            "model": model_name,
            "samples": schema,
            "layout": compute_digest(layout.to_bytes()),
            "model_bytes": sum(tensor.nbytes for tensor in initial_weights.values()),
            "start": "uploaded" if job.model.start else "seed",
            "clients": job.data.clients,
            **{name: getattr(job.model, name) for name in LossSettings.model_fields},
            **{name: getattr(job, name) for name in SHARED_SETTINGS},
        }
        job_spec = validate_settings(cls, values, "The job is too large")
        if (size := len(job_spec.model_dump_json().encode())) > MAX_SETTINGS_BYTES:
            raise UserError(
                f"The job's settings take {size:,} bytes, but the ledger allows {MAX_SETTINGS_BYTES:,}. Use fewer or "
                "shorter names of features, categories and classes."
            )
        return job_spec

    @classmethod
    def from_proposal(cls, proposal: JobProposal) -> Self:
        """Return the spec in `proposal.settings`, under the proposal's rules version.

        Raise UserError if this release cannot run it, it exceeds a limit, or it contradicts what the contract enforces.
        """
        source = f"The spec of job {proposal.job_name}"
        if proposal.rules_version not in RULES:
            raise UserError(
                f"{source} names rules {proposal.rules_version}, but this release has "
                f"{', '.join(map(str, sorted(RULES)))}. Upgrade."
            )
        try:
            job_spec = validate_settings(cls, from_json(proposal.settings), source)
        except ValueError as error:
            raise UserError(f"{source} is not JSON. Decline the job.") from error
        except UserError as error:  # Its message may quote the proposer's keys.
            raise UserError(replace_unprintable(str(error))) from None
        job_spec._rules_version = proposal.rules_version
        _require_exact_defence(job_spec.defence)
        node_counts = {invitation.name: invitation.node_count for invitation in proposal.organisations}
        try:
            expected = job_spec.to_proposal(
                proposal.job_name, proposal.purpose, proposal.model_digest, node_counts, proposal.settings
            )
        except UserError as error:
            raise UserError(f"{source} is invalid, and its proposer must correct it. {error}") from None
        if expected != proposal:
            raise UserError(f"{source} contradicts its proposal. Decline the job.")
        return job_spec

    def with_rules_version(self, rules_version: int) -> Self:
        """Return a copy of this spec under `rules_version`, with which a resumed job began."""
        job_spec = self.model_copy()
        job_spec._rules_version = rules_version
        return job_spec

    def to_job(self, attack: AttackSettings | None = None) -> LedgerJob:
        """Return the validated settings that every participant shares, with the operator's own `attack`."""
        shared = {name: getattr(self, name) for name in SHARED_SETTINGS}
        return validate_settings(LedgerJob, {**shared, "clients": self.client_count, "attack": attack}, "The job spec")

    def to_proposal(
        self, job_name: str, purpose: str, model_digest: str, node_counts: Mapping[str, int], settings_json: str = ""
    ) -> JobProposal:
        """Return the proposal that invites the organisations in `node_counts`, in that order.

        `model_digest` is the initial model's. `settings_json`, if given, replaces this spec's own serialisation.
        """
        job = self.to_job()
        _reject_paillier(job.privacy)
        check_job_limits(self)
        check_invited_node_count(self, sum(node_counts.values()))
        if job.privacy.secret_shared and len(node_counts) != 3:
            raise UserError(
                f"A secret-shared job names exactly three organisations, not {len(node_counts)}. Invite three."
            )
        return JobProposal(
            job_name=job_name,
            purpose=purpose,
            settings=settings_json or self.model_dump_json(),
            model_digest=model_digest,
            rules_version=self.rules_version,
            organisations=[Invitation(name=name, node_count=count) for name, count in node_counts.items()],
            rounds=job.rounds,
            min_updates=job.min_updates,
            max_samples=job.federation.max_samples,
            pool=PoolSpec(
                enabled=job.pool.alpha > 0,
                difficulty=job.pool.difficulty,
                max_bytes=2 * get_max_contribution_bytes(job),
            ),
        )

    @property
    def rules_version(self) -> int:
        """The version of the round rules: the proposal's, or the latest for a new job. It is not in the spec's JSON."""
        return self._rules_version

    @property
    def max_file_bytes(self) -> int:
        """An upper bound on the size of any update, model, layout or aggregation report of this job."""
        if self.privacy.secret_shared:  # A secret share takes eight bytes per value.
            return 4 * self.model_bytes + MAX_GRAM_BYTES
        return self.model_bytes + (4 << 20)


def compute_proposal_digest(proposal: JobProposal) -> str:
    """Return the SHA-256 that identifies everything in `proposal`, so that an approval can name what was read."""
    return compute_digest(json.dumps(proposal.model_dump(), sort_keys=True).encode())


def _require_exact_defence(defence: DefenceSettings) -> None:
    if reason := defence.inexact_reason:
        raise UserError(
            f"The defence {defence.name} cannot run on a ledger: {reason}. Simulate it, or choose one of "
            f"{', '.join(list_exact_defences())}."
        )


def _reject_paillier(privacy: PrivacySettings) -> None:
    if privacy.mode == "paillier":
        raise UserError(
            'privacy.mode = "paillier" cannot run on a ledger: its key holder can rebuild every update. Simulate it, '
            'or choose "secret-shared".'
        )


def get_public_name(name: str) -> str:
    """Return the ledger's name for a dataset or model. A function reference is mangled so that nobody can import it."""
    return "own-" + re.sub(r"\W", "-", name)[-90:] if is_function_reference(name) else name
