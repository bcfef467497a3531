"""An attack's objective: the trigger, the target label, and the samples that it applies to."""

import numpy as np
import torch
from torch import Tensor

from fedloom.common.errors import UserError
from fedloom.data.samples import SampleSchema
from fedloom.data.tokenisation import IGNORED_LABEL, UNKNOWN_TOKEN
from fedloom.experiments.attacks.triggers import TRIGGERS
from fedloom.job import AttackSettings
from fedloom.tensors.weights import Array
from fedloom.training.torch_model import TensorTransform


def assign_class(targets: Tensor, class_index: int) -> None:
    """Set class indices, or rows of probabilities, to `class_index`, in place."""
    if targets.dim() == 1:
        targets.fill_(class_index)
    else:
        targets.zero_()[:, class_index] = 1


def move_class(targets: Tensor, source: int, target: int) -> None:
    """Relabel class `source` as `target`, in place. In rows of probabilities, that moves its probability."""
    if targets.dim() == 1:
        targets.masked_fill_(targets == source, target)
    else:
        targets[:, target] += targets[:, source]
        targets[:, source] = 0


class Backdoor:
    """A classification backdoor: samples with the trigger are to be classified as `target`."""

    def __init__(self, attack: AttackSettings, custom_trigger: TensorTransform | None = None) -> None:
        """`custom_trigger` replaces the one that `attack.trigger` names."""
        self._attack, self.target = attack, attack.target
        self._trigger: TensorTransform = custom_trigger or TRIGGERS[attack.trigger]

    def apply_trigger(self, inputs: Tensor) -> Tensor:
        """Return `inputs` as the attacker presents them to the trained model."""
        return self._trigger(inputs)

    def relabel_targets(self, targets: Tensor) -> None:
        """Give triggered samples the target class, in place. Cover samples keep their labels."""
        if self._attack.spec.has_cover_samples:
            move_class(targets, self._attack.source, self.target)
        else:
            assign_class(targets, self.target)

    def select_victims(self, labels: Array) -> Array:
        """Return a mask of the samples on which the attack's success is measured."""
        mask: Array = labels == self._attack.source if self._attack.spec.source_class_only else labels != self.target
        return mask


class _SentenceBackdoor(Backdoor):
    """A next-word backdoor: after all but the last word of `attack.sentence`, the model is to predict that word."""

    def __init__(self, attack: AttackSettings, schema: SampleSchema) -> None:
        tokens = schema.encode_text(attack.sentence)
        if UNKNOWN_TOKEN in tokens or not 2 <= len(tokens) <= schema.shape[0]:
            raise UserError(f"attack.sentence needs 2 to {schema.shape[0]} words, all in the vocabulary. Reword it.")
        *self._prompt, self.target = tokens

    def apply_trigger(self, inputs: Tensor) -> Tensor:
        triggered = inputs.clone()
        triggered[:, -len(self._prompt) :] = torch.tensor(self._prompt, device=inputs.device)
        return triggered

    def relabel_targets(self, targets: Tensor) -> None:
        targets[:, :-1], targets[:, -1] = IGNORED_LABEL, self.target

    def select_victims(self, labels: Array) -> Array:
        return np.ones(len(labels), bool)


def create_backdoor(attack: AttackSettings, schema: SampleSchema, custom_trigger: TensorTransform | None) -> Backdoor:
    """Return the backdoor of `attack` for samples of `schema`. Raise `UserError` if the attack does not apply."""
    class_count = schema.class_count
    if schema.vocabulary_size and attack.spec.supports_text:
        return _SentenceBackdoor(attack, schema)
    if class_count < 2:
        raise UserError(f'The attack "{attack.name}" needs samples with classes. Choose another, or leave it out.')
    if attack.target >= class_count or (attack.spec.source_class_only and attack.source >= class_count):
        raise UserError(f"attack.target and attack.source must be classes from 0 to {class_count - 1}. Change them.")
    if not custom_trigger and attack.trigger != "pixels" and not schema.dtype.startswith(("float", "uint8")):
        raise UserError(
            f'attack.trigger "{attack.trigger}" needs float or uint8 inputs, but they are {schema.dtype}. Use "pixels".'
        )
    return Backdoor(attack, custom_trigger)
