"""Neurotoxin (Zhang et al., 2022): mask the weights that honest training changes most, so the backdoor persists."""

import torch
from torch import Tensor

from fedloom.experiments.attacks.context import AttackContext, AttackImplementation, PoisoningHooks
from fedloom.tensors.weights import Weights

_MASKED_FRACTION = 0.05


def _train_model(context: AttackContext) -> Weights:
    return context.scale_change(context.train_malicious(_GradientMaskingHooks(context)), 1)


class _GradientMaskingHooks(PoisoningHooks):
    def __init__(self, context: AttackContext) -> None:
        super().__init__(context)
        honest_parameters = context.upload_parameters(context.honest_weights)
        global_parameters = context.upload_parameters(context.global_weights)
        magnitudes = [(new - old).abs() for new, old in zip(honest_parameters, global_parameters, strict=True)]
        flattened = torch.cat([magnitude.flatten().float() for magnitude in magnitudes])
        threshold = flattened.topk(1 + int(_MASKED_FRACTION * len(flattened)), sorted=False).values.min()
        self._masks = [(magnitude < threshold).to(magnitude.dtype) for magnitude in magnitudes]

    def before_step(self, gradients: list[Tensor], parameters: list[Tensor]) -> None:
        torch._foreach_mul_(gradients, self._masks)


ATTACK = AttackImplementation(_train_model)
