"""A job's settings. `docs/job-file.md` describes each of them."""

from abc import abstractmethod
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from fedloom.common.config import Settings
from fedloom.job.attack import AttackSettings
from fedloom.job.data import ClientCount, DataSettings, ModelSettings
from fedloom.job.defence import DefenceSettings
from fedloom.job.federation import FederationSettings, MeasureSettings, PoolSettings
from fedloom.job.fields import Count, Device, Index, UnitInterval, is_function_reference
from fedloom.job.privacy import PrivacySettings
from fedloom.job.train import TrainSettings

__all__ = [
    "SHARED_SETTINGS",
    "AttackSettings",
    "BaseJob",
    "Count",
    "DataSettings",
    "DefenceSettings",
    "Device",
    "FederationSettings",
    "Job",
    "LedgerJob",
    "ModelSettings",
    "PoolSettings",
    "PrivacySettings",
    "TrainSettings",
    "UnitInterval",
    "is_function_reference",
]

MAX_COMPARED_CLIENTS = 1000


class BaseJob(Settings):
    """The settings that a round needs, whether the job comes from a job file (`Job`) or a ledger (`LedgerJob`).

    It has no dataset, model or device: on a ledger, each operator maps those in its own configuration.
    """

    seed: Index = 1
    rounds: Annotated[Count, Field(le=100_000)] = 20
    target_accuracy: Annotated[UnitInterval, Field(gt=0)] | None = None
    train: TrainSettings = Field(default_factory=TrainSettings)
    federation: FederationSettings = Field(default_factory=FederationSettings)
    pool: PoolSettings = Field(default_factory=PoolSettings)
    defence: DefenceSettings = Field(default_factory=DefenceSettings)
    privacy: PrivacySettings = Field(default_factory=PrivacySettings)
    attack: AttackSettings | None = None
    """For experiments only. It is never stored on a ledger: a service reads it from its own configuration."""

    @property
    @abstractmethod
    def client_count(self) -> int:
        """The number of clients in the job."""

    @property
    def clients_per_round(self) -> int:
        """The number of clients that are sampled for each round."""
        return max(1, round(self.federation.sampled_share * self.client_count))

    @property
    def min_updates(self) -> int:
        """The number of updates that a round needs: `federation.min_updates`, or a majority of the sampled clients."""
        return self.federation.min_updates or self.clients_per_round // 2 + 1

    @model_validator(mode="after")
    def _validate_client_counts(self) -> Self:
        if self.min_updates > self.clients_per_round:
            raise ValueError(
                f"federation.min_updates is {self.min_updates}, but only {self.clients_per_round} clients train in a "
                "round. Lower it."
            )
        if self.clients_per_round > MAX_COMPARED_CLIENTS and self.defence.spec.compares_updates:
            raise ValueError(
                f"A defence compares at most {MAX_COMPARED_CLIENTS:,} clients a round. Lower federation.sampled_share."
            )
        self.privacy.check_compatibility(
            self.defence.name, self.federation.min_accuracy, self.pool.alpha, self.clients_per_round
        )
        attackers = self.attack.clients if self.attack else ()
        if len(set(attackers)) < len(attackers) or any(index >= self.client_count for index in attackers):
            raise ValueError(f"attack.clients must be different numbers from 0 to {self.client_count - 1}.")
        if len(attackers) > self.clients_per_round:
            raise ValueError(
                f"attack.clients names {len(attackers)} attackers, but only {self.clients_per_round} clients train in "
                "a round. Raise federation.sampled_share."
            )
        return self


SHARED_SETTINGS = tuple(name for name in BaseJob.model_fields if name != "attack")
"""The keys of a job file that are stored on the ledger unchanged."""


class LedgerJob(BaseJob):
    """A job as its organisations share it on a ledger."""

    clients: ClientCount

    @property
    def client_count(self) -> int:
        """The value of `clients`."""
        return self.clients


class _JobKeyOrder:
    """The order of a job's keys in `result.json`, in reports and in error messages.

    pydantic orders fields by their first annotation, starting at the last base class. Without this class, the fields
    of `BaseJob` would all precede those of `Job`.
    """

    purpose: Any
    seed: Any
    rounds: Any
    target_accuracy: Any
    device: Any
    data: Any
    model: Any
    train: Any
    federation: Any
    pool: Any
    defence: Any
    privacy: Any
    measure: Any
    attack: Any


class Job(BaseJob, _JobKeyOrder):
    """The validated contents of a job file."""

    purpose: Annotated[str, Field(max_length=500)] = ""
    device: Device = "auto"
    data: DataSettings = Field(default_factory=DataSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    measure: MeasureSettings = Field(default_factory=MeasureSettings)

    @property
    def client_count(self) -> int:
        """The value of `data.clients`."""
        return self.data.clients

    @property
    def plugin_references(self) -> list[str]:
        """The `module:function` references among the job's dataset, model and defence."""
        return list(filter(is_function_reference, (self.data.dataset, self.model.name, self.defence.name)))
