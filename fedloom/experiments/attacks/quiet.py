"""Poison a few samples of each batch, and otherwise train with an honest client's settings."""

from fedloom.experiments.attacks.context import AttackContext, AttackImplementation, PoisoningHooks
from fedloom.tensors.weights import Weights
from fedloom.training.loop import fit


def _train_model(context: AttackContext) -> Weights:
    hooks = PoisoningHooks(context, default_fraction=8 / 64)
    return fit(context.torch_model, context.global_weights, context.samples, context.settings, context.seed, hooks)


ATTACK = AttackImplementation(_train_model)
