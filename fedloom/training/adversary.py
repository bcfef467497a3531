"""The interface through which an experiment injects an attack into training, the pool and evaluation.

The implementations are in `fedloom.experiments.attacks`, which no node or aggregator imports.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from fedloom.common.errors import UserError
from fedloom.data.pool.contributions import Contribution
from fedloom.data.samples import Samples
from fedloom.job import AttackSettings, BaseJob, TrainSettings
from fedloom.tensors.weights import Array, Weights
from fedloom.training.batch_minimum import BatchMinimum
from fedloom.training.loop import TrainingHooks, fit
from fedloom.training.torch_model import TorchModel


@dataclass(frozen=True)
class TrainingTask:
    """The inputs of one client's local training in one round, as an honest client uses them."""

    job: BaseJob
    client_index: int
    torch_model: TorchModel
    global_weights: Weights
    samples: Samples
    settings: TrainSettings
    seed: int
    honest_hooks: TrainingHooks
    batch_minimum: BatchMinimum | None

    def train_honestly(self) -> Weights:
        """Return the weights that an honest client trains."""
        return fit(
            self.torch_model,
            self.global_weights,
            self.samples,
            self.settings,
            self.seed,
            self.honest_hooks,
            self.batch_minimum,
        )


class Adversary(Protocol):
    """Controls an experiment's malicious clients, and measures the attack's success. It keeps no state."""

    def controls_client(self, client_index: int, round_number: int) -> bool:
        """Return whether the client attacks in that round."""

    def train_model(self, task: TrainingTask) -> tuple[Weights, int]:
        """Return the weights that a malicious client submits, and the sample count that it claims."""

    def poison_contribution(
        self, contribution: Contribution, local_samples: Samples, client_index: int
    ) -> Contribution:
        """Return what the client contributes to the pool: `contribution` itself, if the client is honest."""

    def measure_attack_success(self, torch_model: TorchModel, weights: Weights, samples: Samples) -> Array:
        """Return, per sample, 1 if the trigger yields the target class, 0 if not, and −1 if it is not attacked."""


AdversaryFactory = Callable[[AttackSettings], Adversary]


def build_adversary(attack: AttackSettings | None, factory: AdversaryFactory | None) -> Adversary | None:
    """Return the adversary for a service's `attack` setting, or None if it has none."""
    if attack is None:
        return None
    if factory is None:
        raise UserError(
            "attack is set, but this entry point loads no attack code. Remove attack from the configuration, or start "
            "the service with `fedloom node` or `fedloom aggregator`."
        )
    return factory(attack)
