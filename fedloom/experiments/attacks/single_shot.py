"""Model replacement (Bagdasaryan et al., 2020): in one round, submit G + n × (w − G), so that the average is w."""

from fedloom.experiments.attacks.constrain_and_scale import ConstrainedPoisoningHooks
from fedloom.experiments.attacks.context import AttackContext, AttackImplementation
from fedloom.tensors.weights import Weights


def _train_model(context: AttackContext) -> Weights:
    weights = context.train_malicious(ConstrainedPoisoningHooks(context))
    return context.scale_change(weights, context.job.clients_per_round / len(context.attack.clients))


ATTACK = AttackImplementation(_train_model)
