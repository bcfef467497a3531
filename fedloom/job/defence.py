"""The `[defence]` settings, and the registry in which each built-in defence declares what it needs.

To add a defence, write a module with a function `filter_updates(candidates) -> Ruling` and add one entry to `DEFENCES`.
Entries name their module as a string, so that validating a job imports none of them.
"""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fedloom.common.config import Settings
from fedloom.job.fields import Index, NonNegative, Positive, UnitInterval, build_choice_validator, is_function_reference


@dataclass(frozen=True, kw_only=True)
class DefenceSpec:
    """What a defence needs from the rest of the system. Code reads these fields and never tests a defence's name."""

    module: str | None
    """The module that defines `filter_updates`; None for a defence that the job names as `module:function`."""
    inexact_reason: str | None = None
    """Why the result differs between processors. A defence with such a reason cannot run on a ledger."""
    uses_detector: bool = False
    """It scores with `defence.detector`, and so is exact only with COF."""
    uses_attacker_count: bool = False
    """It tolerates the number of attackers in `defence.attackers`."""
    caps_weights: bool = False
    """It has a cap of its own on the weight that a claimed sample count gives."""
    selects_one_update: bool = False
    """A round's result is a single client's update."""
    compares_updates: bool = True
    """It needs all of a round's updates at once. If False, it must be plain FedAvg: a simulation streams the updates,
    buffers are not clipped, and a round may have any number of clients."""
    gram_matrices_only: bool = False
    """It is admitted to the secret-shared mode: it can decide from Gram matrices alone, and its `Ruling` has only
    rejections, weights and clip factors that the revealed sum can represent."""
    distances_only: bool = False
    """It is admitted to the Paillier mode: it can decide from the distances between updates alone."""
    quantise_clip_factors: bool = False
    """Clip factors are rounded to five significant bits in every mode, so that the private modes, which need short
    factors, give the plaintext mode's result."""
    equal_steps: bool = False
    """From round 2, every client takes the number of steps that the previous round's mean sample count implies."""
    patch_augmentation: bool = False
    """Honest clients train on images with random patches, as `defence.marked_share` sets."""


DEFENCES: dict[str, DefenceSpec] = {
    "default": DefenceSpec(
        module="fedloom.defences.default",
        caps_weights=True,
        gram_matrices_only=True,
        quantise_clip_factors=True,
        equal_steps=True,
        patch_augmentation=True,
    ),
    "none": DefenceSpec(module="fedloom.defences.none", compares_updates=False, gram_matrices_only=True),
    "fld": DefenceSpec(
        module="fedloom.defences.fld",
        uses_detector=True,
        gram_matrices_only=True,
        distances_only=True,
        quantise_clip_factors=True,
    ),
    "median": DefenceSpec(module="fedloom.defences.median"),
    "trimmed-mean": DefenceSpec(module="fedloom.defences.trimmed_mean", uses_attacker_count=True),
    "krum": DefenceSpec(module="fedloom.defences.krum", uses_attacker_count=True, selects_one_update=True),
    "multi-krum": DefenceSpec(module="fedloom.defences.multi_krum", uses_attacker_count=True),
    "bulyan": DefenceSpec(module="fedloom.defences.bulyan", uses_attacker_count=True),
    "rfa": DefenceSpec(module="fedloom.defences.rfa"),
    "foolsgold": DefenceSpec(
        module="fedloom.defences.foolsgold",
        inexact_reason="it takes logarithms, whose last bits differ between processors",
    ),
    "dp-noise": DefenceSpec(
        module="fedloom.defences.dp_noise",
        inexact_reason="its Gaussian noise differs between processors, and a seed that all can read would make it "
        "useless",
    ),
    "flame": DefenceSpec(
        module="fedloom.defences.flame",
        inexact_reason="its clustering and its Gaussian noise differ between processors",
    ),
}
"""The built-in defences, by the value of `defence.name`."""

_CUSTOM_DEFENCE = DefenceSpec(
    module=None, inexact_reason="it is code of your own, and a job on a ledger carries names and numbers only"
)


class DefenceSettings(Settings):
    """The `[defence]` table: how updates are filtered."""

    name: Annotated[str, build_choice_validator(DEFENCES)] = "default"
    marked_share: UnitInterval | None = None
    threshold: Positive = 3.0
    detector: Annotated[str, Field(pattern=r"^[a-z_0-9]{1,40}$")] = "cof"
    flatten: bool = False
    attackers: Index | None = None
    noise: NonNegative | None = None

    @property
    def spec(self) -> DefenceSpec:
        """The declarations of the defence that `name` selects."""
        return _CUSTOM_DEFENCE if is_function_reference(self.name) else DEFENCES[self.name]

    @property
    def inexact_reason(self) -> str | None:
        """Why organisations cannot agree on this defence's result bit for bit, or None if they can."""
        if self.spec.uses_detector and self.detector != "cof":
            return "PyOD's detectors round differently on different processors"
        return self.spec.inexact_reason


def list_exact_defences() -> list[str]:
    """Return the names of the defences that can run on a ledger, in registration order."""
    return [name for name, spec in DEFENCES.items() if not spec.inexact_reason]


def list_defences_for_mode(mode: str) -> list[str]:
    """Return the sorted names of the defences admitted to `privacy.mode` "secret-shared" or "paillier"."""
    return sorted(
        name
        for name, spec in DEFENCES.items()
        if (spec.distances_only if mode == "paillier" else spec.gram_matrices_only)
    )
