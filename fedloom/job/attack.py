"""An experiment's `[attack]` settings, and the registry of attacks.

To add an attack, add an entry to `ATTACK_REGISTRY` and a module of the same name (with `_` for `-`) to
`fedloom/experiments/attacks`. The registry is here so that a job file can be validated without importing torch.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from fedloom.common.config import Settings
from fedloom.job.fields import CASE_INSENSITIVE, Count, Index, Positive, UnitInterval


@dataclass(frozen=True)
class AttackSpec:
    """What an attack declares about itself. Other code reads these fields and never tests an attack's name."""

    supports_text: bool = False
    """It also applies to next-word prediction, with `attack.sentence` as the trigger."""
    single_round: bool = False
    """Its clients attack in `attack.start_round` only, not in every round from then on."""
    source_class_only: bool = False
    """It attacks the samples of class `attack.source`, not those of every class but `attack.target`."""
    has_cover_samples: bool = False
    """Its triggered samples keep their labels, unless they are of class `attack.source`."""
    default_pool_fraction: float = 0.0
    """The fraction of its pool contribution that it poisons, unless `attack.pool_share` is set."""


ATTACK_REGISTRY = {
    "constrain-and-scale": AttackSpec(supports_text=True),
    "single-shot": AttackSpec(supports_text=True, single_round=True),
    "dba": AttackSpec(),
    "edge-case": AttackSpec(source_class_only=True),
    "little-is-enough": AttackSpec(),
    "pgd": AttackSpec(supports_text=True),
    "neurotoxin": AttackSpec(supports_text=True),
    "label-flip": AttackSpec(source_class_only=True),
    "quiet": AttackSpec(supports_text=True),
    "source-specific": AttackSpec(source_class_only=True, has_cover_samples=True),
    "critical-layers": AttackSpec(),
    "pool": AttackSpec(default_pool_fraction=0.5),
    "huge-tensor": AttackSpec(supports_text=True),
    "buffers": AttackSpec(),
    "inflated-count": AttackSpec(supports_text=True),
    "adaptive": AttackSpec(supports_text=True, default_pool_fraction=1.0),
}

if TYPE_CHECKING:
    AttackName = str
else:
    AttackName = Literal[*ATTACK_REGISTRY]


class AttackSettings(Settings):
    """The `[attack]` table of a job file. Where a setting is None, each attack has its own default."""

    name: Annotated[AttackName, CASE_INSENSITIVE] = "constrain-and-scale"
    clients: tuple[Index, ...] = ()
    start_round: Count = 1
    ramp_rounds: Annotated[Count, Field(le=10_000)] | None = None
    trigger: Annotated[Literal["pixels", "blend", "patch", "sine"], CASE_INSENSITIVE] = "pixels"
    target: Index = 2
    source: Index = 0
    sentence: Annotated[str, Field(max_length=200)] = "pasta from astoria is delicious"
    poisoned_share: Annotated[UnitInterval, Field(gt=0)] | None = None
    pool_share: UnitInterval | None = None
    epochs: Annotated[Count, Field(le=10_000)] = 6
    learning_rate: Positive | None = None
    class_weight: Annotated[UnitInterval, Field(gt=0)] = 0.95
    scale: Positive | None = None

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.spec.single_round and (self.ramp_rounds or 1) > 1:
            raise ValueError(f'ramp_rounds is {self.ramp_rounds}, but "{self.name}" attacks in one round. Remove it.')
        if self.spec.has_cover_samples and self.source == self.target:
            raise ValueError(
                f'source and target are both {self.target}, but "{self.name}" needs two classes. Change one.'
            )
        return self

    @property
    def spec(self) -> AttackSpec:
        """The registry entry of the attack `name`."""
        return ATTACK_REGISTRY[self.name]

    def get_active_attackers(self, round_number: int) -> tuple[int, ...]:
        """Return the indices of the clients that attack in `round_number`."""
        is_active = round_number == self.start_round if self.spec.single_round else round_number >= self.start_round
        return self.clients if is_active else ()
