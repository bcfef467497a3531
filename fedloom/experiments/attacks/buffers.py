"""Honest parameters with poisoned BatchNorm statistics, which a defence that reads only parameters cannot detect."""

import numpy as np

from fedloom.common.errors import UserError
from fedloom.experiments.attacks.context import AttackContext, AttackImplementation
from fedloom.tensors.weights import Weights


def _train_model(context: AttackContext) -> Weights:
    mean_names = [name for name in context.torch_model.layout.buffers if name.endswith("running_mean")]
    if not mean_names:
        raise UserError('The attack "buffers" needs a model with BatchNorm. Choose one, such as resnet18-light.')
    weights, shift = context.honest_weights, context.attack.scale or 10
    deviations = {name: np.sqrt(weights[name.removesuffix("mean") + "var"]) for name in mean_names}
    return {**weights, **{name: weights[name] + shift * deviation for name, deviation in deviations.items()}}


ATTACK = AttackImplementation(_train_model)
