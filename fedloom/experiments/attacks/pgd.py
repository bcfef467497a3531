"""Projected gradient descent (Wang et al., 2020): after each step, project onto an L2 ball around the global model.

The ball's radius is `scale` times the norm of the attacker's own honest update.
"""

import torch
from torch import Tensor

from fedloom.experiments.attacks.context import AttackContext, AttackImplementation, PoisoningHooks
from fedloom.tensors.weights import Weights
from fedloom.training.loop import compute_norms


def _train_model(context: AttackContext) -> Weights:
    return context.train_malicious(_ProjectionHooks(context))


class _ProjectionHooks(PoisoningHooks):
    def __init__(self, context: AttackContext) -> None:
        super().__init__(context)
        self._global_parameters = context.upload_parameters(context.global_weights)
        honest_changes = torch._foreach_sub(context.upload_parameters(context.honest_weights), self._global_parameters)
        self._radius = (context.attack.scale or 1.5) * compute_norms(honest_changes).norm()

    def after_step(self, parameters: list[Tensor]) -> None:
        changes = torch._foreach_sub(parameters, self._global_parameters)
        torch._foreach_mul_(changes, (1 - self._radius / compute_norms(changes).norm().clamp_min(1e-12)).clamp_min(0))
        torch._foreach_sub_(parameters, changes)


ATTACK = AttackImplementation(_train_model)
