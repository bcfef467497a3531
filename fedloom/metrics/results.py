"""The schema of `result.json`. `docs/results.md` describes each field."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from fedloom.common.errors import UserError

LedgerKind = Literal["fabric", "embedded", "none"]


class RoundResult(BaseModel):
    """The outcome and metrics of one round. Clients are named by their index, as a string."""

    round: int
    accuracy: float | None
    backdoor_accuracy: float | None
    seconds: float
    model_sha256: str
    accepted: list[str]
    rejected: dict[str, str]
    missing: list[str]
    """The clients that were sampled for the round but submitted no update."""
    flags: dict[str, list[int]]
    """For each scored client, the indices into `Result.layers` that the defence flagged."""
    similarity: dict[str, float]
    similarity_variance: float | None
    weight_divergence: float | None
    accuracy_by_class: list[float | None]
    accuracy_by_organisation: dict[str, float | None]
    metrics: dict[str, float] = {}
    """AUROC, sensitivity and specificity for two classes, errors for a regression, and the model's own metrics."""
    metrics_by_organisation: dict[str, dict[str, float]] = {}
    attested: list[str] = []
    dissenters: list[str] = []
    one_sided_exclusions: dict[str, list[str]] = {}
    """The refusing organisations of each client that was excluded although fewer than a quorum refused its update."""


class PoolResult(BaseModel):
    """The digest, size and contributors of the shared pool."""

    sha256: str
    samples: int
    given: dict[str, int]
    """The sample count of each accepted contribution, by client."""
    withheld: dict[str, str]
    """For each other client, the reason that it is not in the pool."""


class Result(BaseModel):
    """The settings and results of a job."""

    format: Literal[1] = 1
    job: dict[str, Any]
    rules_version: int = 1
    """The version of the rules that computed the rounds."""
    ledger: LedgerKind
    model_sha256: str
    ending: Literal["rounds", "target", "cancelled", "abandoned"] | None = None
    """The termination reason, or None while the job is unfinished."""
    ledger_job: str | None = None
    """The job's name on its ledger."""
    inputs_sha256: str
    """The digest of the clients' data, the test set and the initial model."""
    device: str
    layers: list[str]
    organisations: dict[str, list[str]]
    notes: list[str] = []
    epsilon: dict[str, float] = {}
    """The privacy budget that each client has spent, if the job has a budget."""
    classes: list[str] = []
    flagged: dict[str, str] = {}
    """The clients with enough consecutive rejections to need manual review, each with a description."""
    pool: PoolResult | None = None
    rounds: list[RoundResult] = []

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read `result.json` in `folder`. Raise `UserError` if it is missing or invalid."""
        path = folder / "result.json"
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            raise UserError(f"{path} is not a result that this Fedloom can read. Choose another directory.") from error


def get_job_value(job: Mapping[str, Any], key: str) -> Any:
    """Return the value of the dotted `key` in `Result.job`, or None if it is not set."""
    table, _, name = key.rpartition(".")
    return ((get_job_value(job, table) or {}) if table else job).get(name)
