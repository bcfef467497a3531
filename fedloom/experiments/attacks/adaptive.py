"""An adaptive attack on the default defence.

It starts from its honest weights, so that its distances to the other clients stay typical. It limits each parameter's
change to `scale` times the honest norm, and submits honest buffers. Its pool contribution is crafted so that
pseudo-labelling gives it the target class.
"""

import torch
from torch import Tensor

from fedloom.experiments.attacks.context import AttackContext, AttackImplementation, PoisoningHooks
from fedloom.tensors.weights import Weights
from fedloom.training.loop import compute_norms

_TARGET_BLEND_WEIGHT = 0.6
"""The weight of the target-class image in a crafted pool image: just enough for the global model to predict it."""


def _train_model(context: AttackContext) -> Weights:
    weights = context.train_malicious(_NormMatchingHooks(context), context.honest_weights)
    return {**context.honest_weights, **{name: weights[name] for name in context.torch_model.layout.parameters}}


def _blend_with_target_class(inputs: Tensor, target_class_inputs: Tensor) -> Tensor:
    return torch.lerp(inputs, target_class_inputs, _TARGET_BLEND_WEIGHT)


class _NormMatchingHooks(PoisoningHooks):
    def __init__(self, context: AttackContext) -> None:
        super().__init__(context)
        self._global_parameters = context.upload_parameters(context.global_weights)
        honest_changes = torch._foreach_sub(context.upload_parameters(context.honest_weights), self._global_parameters)
        self._radii = (context.attack.scale or 1.25) * compute_norms(honest_changes)

    def after_step(self, parameters: list[Tensor]) -> None:
        changes = torch._foreach_sub(parameters, self._global_parameters)
        excess_fractions = (1 - self._radii / compute_norms(changes).clamp_min(1e-12)).clamp_min(0)
        torch._foreach_mul_(changes, list(excess_fractions.unbind()))
        torch._foreach_sub_(parameters, changes)


ATTACK = AttackImplementation(_train_model, disguise_pool_inputs=_blend_with_target_class)
