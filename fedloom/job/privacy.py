"""The `[privacy]` table: update confidentiality and differential privacy. `docs/privacy.md` has the threat model."""

from typing import Annotated, Literal

from pydantic import Field

from fedloom.common.config import Settings
from fedloom.job.defence import list_defences_for_mode
from fedloom.job.fields import CASE_INSENSITIVE, Count, Positive
from fedloom.job.source import LocalPath

MAX_SECRET_SHARED_CLIENTS = 128
"""The limit that keeps an update underdetermined in the secret-shared mode.

Each of an organisation's own nodes gives it one linear equation in another node's layer, which has at least 256 values.
"""


class BudgetSettings(Settings):
    """DP-SGD settings. A client trains until its cumulative privacy loss would exceed (`epsilon`, `delta`)."""

    epsilon: Positive
    delta: Annotated[Positive, Field(le=0.01)] = 1e-5
    noise: Annotated[Positive, Field(ge=0.1, le=1000)] = 1.0
    """The standard deviation of the noise, as a multiple of `clip`."""
    clip: Positive = 1.0
    """The maximum L2 norm of one sample's gradient."""


class NodeBudget(BudgetSettings):
    """A node's differential-privacy budget, over all its jobs."""

    account: LocalPath
    """The file that records the privacy loss of all the node's jobs."""
    declared_sample_count: Count | None = None
    """An approximate number of samples that the operator makes public. Without it, the node publishes a noisy count."""


class PrivacySettings(Settings):
    """The aggregation mode, which determines who can read an update, and the optional privacy budget."""

    mode: Annotated[Literal["plain", "paillier", "secret-shared"], CASE_INSENSITIVE] = "plain"
    min_mix: Annotated[Count, Field(ge=2)] = 2
    """The minimum number of nodes outside any one organisation that a revealed sum must include."""
    merge: bool = False
    """Restrict the defence to its input in the secret-shared mode: small tensors merged, and no column statistics."""
    budget: BudgetSettings | None = None

    @property
    def secret_shared(self) -> bool:
        """Whether `mode` is `secret-shared`."""
        return self.mode == "secret-shared"

    @property
    def merges_tensors(self) -> bool:
        """Whether the defence sees merged tensors, because of `merge` or of the mode."""
        return self.merge or self.secret_shared

    def check_compatibility(self, defence: str, min_accuracy: float, alpha: float, clients_per_round: int) -> None:
        """Raise `ValueError` if the job's other settings are incompatible with `mode` or `budget`.

        `defence` is `defence.name`, `min_accuracy` is `federation.min_accuracy`, and `alpha` is `pool.alpha`.
        """
        if self.budget and alpha:
            raise ValueError("A client with privacy.budget gives no raw samples to a pool. Remove pool.alpha.")
        if self.mode == "plain":
            return
        mode, defences = f'privacy.mode = "{self.mode}"', list_defences_for_mode(self.mode)
        if defence not in defences:
            raise ValueError(f"{mode} cannot run the defence {defence}. Set defence.name to {' or '.join(defences)}.")
        if min_accuracy:
            raise ValueError(f"With {mode} nobody can test an update's accuracy. Remove federation.min_accuracy.")
        if self.secret_shared and clients_per_round > MAX_SECRET_SHARED_CLIENTS:
            raise ValueError(
                f"{mode} hides at most {MAX_SECRET_SHARED_CLIENTS} clients a round. Lower federation.sampled_share."
            )
        if self.secret_shared and 2 * clients_per_round < 3 * self.min_mix:
            raise ValueError(
                f"A round of {clients_per_round} clients never has privacy.min_mix = {self.min_mix} of them "
                f"outside each of three organisations. Let at least {-(-3 * self.min_mix // 2)} train in a round."
            )
