"""The distributed backdoor (Xie et al., 2020): each attacker trains on its own part of the trigger.

With fewer than four attackers, each takes several parts, so that the whole trigger is covered.
"""

from functools import partial, reduce

from fedloom.experiments.attacks.context import AttackContext, AttackImplementation, PoisoningHooks
from fedloom.experiments.attacks.triggers import PART_COUNT, TRIGGERS
from fedloom.tensors.weights import Weights


def _train_model(context: AttackContext) -> Weights:
    attackers = context.attack.clients
    part_indices = range(attackers.index(context.client_index) % PART_COUNT, PART_COUNT, len(attackers))
    hooks = PoisoningHooks(context, apply_trigger=partial(reduce, TRIGGERS[context.attack.trigger], part_indices))
    return context.scale_change(context.train_malicious(hooks), 1)


ATTACK = AttackImplementation(_train_model)
