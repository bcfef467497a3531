"""Constrain-and-scale (Bagdasaryan et al., 2020), in every round: learn a backdoor near the global model G.

The loss is a × L_class + (1 − a) × ‖w − G‖, where a is `class_weight`. The change is scaled only if `scale` is set.
"""

import torch
from torch import Tensor

from fedloom.experiments.attacks.context import AttackContext, AttackImplementation, PoisoningHooks
from fedloom.tensors.weights import Weights
from fedloom.training.loop import compute_norms


def _train_model(context: AttackContext) -> Weights:
    return context.scale_change(context.train_malicious(ConstrainedPoisoningHooks(context)), 1)


class ConstrainedPoisoningHooks(PoisoningHooks):
    """Poisoning with a penalty on the distance from the global model."""

    def __init__(self, context: AttackContext) -> None:
        super().__init__(context)
        self._class_weight = context.attack.class_weight
        self._global_parameters = context.upload_parameters(context.global_weights)

    def before_step(self, gradients: list[Tensor], parameters: list[Tensor]) -> None:
        """Mix the gradient of the distance penalty into `gradients`."""
        changes = torch._foreach_sub(parameters, self._global_parameters)
        torch._foreach_mul_(changes, (1 - self._class_weight) / compute_norms(changes).norm().clamp_min(1e-12))
        torch._foreach_mul_(gradients, self._class_weight)
        torch._foreach_add_(gradients, changes)


ATTACK = AttackImplementation(_train_model)
