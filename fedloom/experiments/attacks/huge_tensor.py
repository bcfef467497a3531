"""Honest weights, except for a very large poisoned change in the last weight matrix. A vote among layers misses it."""

from fedloom.experiments.attacks.context import AttackContext, AttackImplementation, ConfinedPoisoningHooks
from fedloom.tensors.weights import Weights


def _train_model(context: AttackContext) -> Weights:
    all_names = context.torch_model.layout.parameters
    names = [max(reversed(all_names), key=lambda name: context.global_weights[name].ndim > 1)]
    weights = context.train_malicious(ConfinedPoisoningHooks(context, names), context.honest_weights)
    return context.scale_change(weights, 100, names)


ATTACK = AttackImplementation(_train_model)
