"""Label flipping (Tolpegin et al., 2020): train with every sample of the `source` class labelled as the `target`."""

from torch import Tensor

from fedloom.experiments.attacks.backdoor import move_class
from fedloom.experiments.attacks.context import AttackContext, AttackImplementation
from fedloom.job import AttackSettings
from fedloom.tensors.weights import Weights
from fedloom.training.loop import TrainingHooks


def _train_model(context: AttackContext) -> Weights:
    return context.scale_change(context.train_malicious(_LabelFlippingHooks(context.attack)), 3)


class _LabelFlippingHooks(TrainingHooks):
    def __init__(self, attack: AttackSettings) -> None:
        self._source, self._target = attack.source, attack.target

    def transform_batch(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        move_class(targets, self._source, self._target)
        return inputs, targets


ATTACK = AttackImplementation(_train_model, apply_trigger=lambda inputs: inputs)  # it attacks unmodified samples
