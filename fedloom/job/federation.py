"""The `[federation]`, `[pool]` and `[measure]` tables of a job."""

from typing import Annotated, Literal

from pydantic import Field

from fedloom.common.config import Settings
from fedloom.job.fields import CASE_INSENSITIVE, Count, Index, Positive, UnitInterval

DEFAULT_DEADLINE_SECONDS = 600.0
"""The default of a job's `deadline`, and of an aggregator's `min_deadline`."""


class FederationSettings(Settings):
    """Client sampling, update weighting, acceptance limits, the round's deadline and update retention."""

    sampled_share: Annotated[UnitInterval, Field(gt=0)] = 1.0
    weighting: Annotated[Literal["equal", "samples"], CASE_INSENSITIVE] = "equal"
    max_samples: Count = 1_000_000
    min_accuracy: UnitInterval = 0.0
    min_updates: Count | None = None
    deadline: Positive = DEFAULT_DEADLINE_SECONDS
    keep_rounds: Count | None = None

    def is_round_retained(self, round_number: int, open_round_number: int) -> bool:
        """Return True if stores still hold the updates of `round_number` while `open_round_number` is open.

        The updates are deleted once `keep_rounds` later rounds are final.
        """
        return self.keep_rounds is None or round_number + self.keep_rounds >= open_round_number


class PoolSettings(Settings):
    """The shared pool: the fraction that each client contributes, with or without labels, and its proof of work."""

    alpha: UnitInterval = 0.0
    labels: bool = False
    difficulty: Annotated[Index, Field(le=24)] = 16


class MeasureSettings(Settings):
    """Optional measurements of an experiment."""

    divergence: bool = False
