"""What an attack module defines, and the building blocks that it is written with."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedloom.data.samples import Samples
from fedloom.experiments.attacks.backdoor import Backdoor
from fedloom.job import AttackSettings
from fedloom.job.client_sampling import derive_seed
from fedloom.tensors.weights import Array, Weights
from fedloom.training.adversary import TrainingTask
from fedloom.training.loop import TrainingHooks, fit
from fedloom.training.torch_model import TensorTransform
from fedloom.training.transfer import upload_arrays

DEFAULT_POISONED_FRACTION = 20 / 64


@dataclass(frozen=True)
class AttackContext(TrainingTask):
    """A malicious client's training task in one round, with the attack's settings and backdoor."""

    attack: AttackSettings
    backdoor: Backdoor

    @cached_property
    def honest_weights(self) -> Weights:
        """The weights that this client would submit if it were honest."""
        return self.train_honestly()

    def find_source_rows(self) -> Array:
        """Return the indices of the samples whose label, or most probable class, is `attack.source`."""
        labels = self.samples.labels
        return np.flatnonzero((labels if labels.ndim == 1 else labels.argmax(axis=1)) == self.attack.source)

    def train_malicious(
        self, hooks: TrainingHooks, initial_weights: Weights | None = None, samples: Samples | None = None
    ) -> Weights:
        """Train for `attack.epochs` at `attack.learning_rate`, by default from the global weights."""
        learning_rate = self.attack.learning_rate or self.settings.learning_rate
        step_count = self.attack.epochs * -(-len(self.samples) // self.settings.batch_size)
        settings = self.settings.model_copy(
            update={"steps": step_count, "learning_rate": learning_rate, "proximal": 0.0}
        )
        initial_weights, samples = initial_weights or self.global_weights, samples or self.samples
        return fit(self.torch_model, initial_weights, samples, settings, self.seed, hooks)

    def scale_change(self, weights: Weights, default_factor: float, names: Iterable[str] = ()) -> Weights:
        """Multiply the change from the global weights by `attack.scale` or `default_factor`.

        Only the parameters in `names` are scaled, or all parameters if it is empty.
        """
        factor, origin = self.attack.scale or default_factor, self.global_weights
        names = names or self.torch_model.layout.parameters
        return {**weights, **{name: origin[name] + factor * (weights[name] - origin[name]) for name in names}}

    def upload_parameters(self, weights: Weights) -> list[Tensor]:
        """Return the trainable parameters of `weights` on the training device, in the order of `Layout.parameters`."""
        parameters = {name: weights[name] for name in self.torch_model.layout.parameters}
        return list(upload_arrays(parameters, self.torch_model.device).values())


def _count_samples(context: AttackContext) -> int:
    return len(context.samples)


@dataclass(frozen=True)
class AttackImplementation:
    """The functions that make up an attack. Each attack module has one, named `ATTACK`."""

    train_model: Callable[[AttackContext], Weights]
    """Returns the weights that the malicious client submits."""
    claim_sample_count: Callable[[AttackContext], int] = _count_samples
    """Returns the sample count that it submits with them: by default the true one."""
    apply_trigger: TensorTransform | None = None
    """Replaces the trigger that `attack.trigger` names."""
    disguise_pool_inputs: Callable[[Tensor, Tensor], Tensor] | None = None
    """Changes poisoned pool inputs before the trigger is applied. It also gets as many inputs of the target class."""


class PoisoningHooks(TrainingHooks):
    """Applies the trigger to the first samples of each batch, and relabels them as the target.

    If `attack.poisoned_share` is not a whole number of samples per batch, the remainder carries over to the next batch,
    so that a rate below one sample per batch is exact too. Otherwise the count is rounded, to at least one.
    """

    def __init__(
        self,
        context: AttackContext,
        default_fraction: float = DEFAULT_POISONED_FRACTION,
        apply_trigger: TensorTransform | None = None,
    ) -> None:
        self._backdoor, self._fraction = context.backdoor, context.attack.poisoned_share or default_fraction
        self._apply_trigger = apply_trigger or context.backdoor.apply_trigger
        self._rng = np.random.default_rng(derive_seed(context.job, "poisoning", context.seed))
        self._carries_remainder = bool((context.attack.poisoned_share or 0) * context.settings.batch_size % 1)
        self._remainder = self._rng.random()  # A random start keeps the rate unbiased in a round of few batches.

    def transform_batch(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Poison the first samples of the batch, in place."""
        if count := self._count_poisoned_rows(len(inputs)):
            self.poison_rows(inputs[:count], targets[:count])
        return inputs, targets

    def poison_rows(self, inputs: Tensor, targets: Tensor) -> None:
        """Apply the trigger to all of `inputs` and relabel `targets`, in place."""
        inputs.copy_(self._apply_trigger(inputs))
        self._backdoor.relabel_targets(targets)

    def _count_poisoned_rows(self, row_count: int) -> int:
        if not self._carries_remainder:
            return max(1, round(self._fraction * row_count))
        count, self._remainder = divmod(self._remainder + self._fraction * row_count, 1)
        return int(count)


class ConfinedPoisoningHooks(PoisoningHooks):
    """Poisoning that trains only the parameters in `names`."""

    def __init__(self, context: AttackContext, names: Iterable[str]) -> None:
        super().__init__(context)
        trained_names, all_names = set(names), context.torch_model.layout.parameters
        self._frozen_indices = [index for index, name in enumerate(all_names) if name not in trained_names]

    def before_step(self, gradients: list[Tensor], parameters: list[Tensor]) -> None:
        """Zero the gradients of all other parameters."""
        if self._frozen_indices:
            torch._foreach_zero_([gradients[index] for index in self._frozen_indices])
