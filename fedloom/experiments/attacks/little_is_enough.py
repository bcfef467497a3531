"""A Little Is Enough (Baruch et al., 2019): a backdoor kept within z standard deviations of honest models.

The attacker estimates each weight's mean and standard deviation by training honestly on subsets of its own samples.
`scale` is z.
"""

import numpy as np
import torch
from torch import Tensor

from fedloom.experiments.attacks.context import AttackContext, AttackImplementation, PoisoningHooks
from fedloom.tensors.weights import Weights
from fedloom.training.loop import fit

_SUBSET_COUNT = 4


def _train_model(context: AttackContext) -> Weights:
    return context.train_malicious(_ClampingHooks(context), context.honest_weights)


class _ClampingHooks(PoisoningHooks):
    def __init__(self, context: AttackContext) -> None:
        super().__init__(context)
        sample_count, z = len(context.samples), context.attack.scale or 1.5
        settings = context.settings.model_copy(update={"steps": context.settings.count_steps(sample_count)})
        subsets = np.array_split(np.resize(np.arange(sample_count), max(sample_count, _SUBSET_COUNT)), _SUBSET_COUNT)
        models = [
            context.upload_parameters(
                fit(context.torch_model, context.global_weights, context.samples[rows], settings, context.seed)
            )
            for rows in subsets
        ]
        moments = [torch.std_mean(torch.stack(estimates), dim=0) for estimates in zip(*models, strict=True)]
        self._lower_bounds = [mean - z * deviation for deviation, mean in moments]
        self._upper_bounds = [mean + z * deviation for deviation, mean in moments]

    def after_step(self, parameters: list[Tensor]) -> None:
        torch._foreach_maximum_(parameters, self._lower_bounds)
        torch._foreach_minimum_(parameters, self._upper_bounds)


ATTACK = AttackImplementation(_train_model)
