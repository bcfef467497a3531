"""The `[train]` table of a job."""

from typing import Annotated, Literal, Self

from pydantic import Field

from fedloom.common.config import Settings
from fedloom.job.fields import CASE_INSENSITIVE, Count, NonNegative, Positive, UnitInterval


class TrainSettings(Settings):
    """The hyperparameters of a client's local training."""

    epochs: Annotated[Count, Field(le=10_000)] = 1
    steps: Count | None = None
    batch_size: Count = 64
    optimiser: Annotated[Literal["sgd", "adam", "adamw"], CASE_INSENSITIVE] = "sgd"
    learning_rate: Positive = 0.05
    halving_rounds: Positive | None = None
    momentum: Annotated[UnitInterval, Field(lt=1)] = 0.0
    weight_decay: NonNegative = 0.0
    max_gradient_norm: Positive | None = None
    proximal: NonNegative = 0.0
    precision: Annotated[Literal["float32", "bfloat16"], CASE_INSENSITIVE] = "float32"

    def apply_schedule(self, round_number: int) -> Self:
        """Return these settings with the learning rate of `round_number`.

        The schedule is θ / (t + ε), where t = `round_number` − 1, ε = `halving_rounds` and θ = `learning_rate` × ε.
        """
        if self.halving_rounds is None:
            return self
        rate = self.learning_rate * self.halving_rounds / (round_number - 1 + self.halving_rounds)
        return self.model_copy(update={"learning_rate": rate})

    def count_steps(self, sample_count: int) -> int:
        """Return a round's number of optimiser steps: `steps`, or else `epochs` passes over `sample_count` samples."""
        return self.steps or self.epochs * -(-sample_count // self.batch_size)
