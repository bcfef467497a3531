"""Backdoor-critical layers (Zhuang et al., 2024): poison only the quarter of the layers that the backdoor needs most.

They are found by substitution: restore each honest layer in a backdoored model, and measure how the backdoor weakens.
"""

from fedloom.experiments.attacks.context import (
    AttackContext,
    AttackImplementation,
    ConfinedPoisoningHooks,
    PoisoningHooks,
)
from fedloom.tensors.weights import Weights

_PROBE_SAMPLE_COUNT = 100


def _train_model(context: AttackContext) -> Weights:
    names, honest_weights = context.torch_model.layout.parameters, context.honest_weights
    poisoned_weights = context.train_malicious(PoisoningHooks(context), honest_weights)

    def measure_backdoor_without(name: str) -> float:
        weights, inputs = {**poisoned_weights, name: honest_weights[name]}, context.samples.inputs[:_PROBE_SAMPLE_COUNT]
        scores = context.torch_model.predict_scores(weights, inputs, context.backdoor.apply_trigger)
        return float(scores.log_softmax(dim=1)[:, context.attack.target].mean())

    critical_names = sorted(names, key=measure_backdoor_without)[: max(1, round(len(names) / 4))]
    weights = context.train_malicious(ConfinedPoisoningHooks(context, critical_names), honest_weights)
    return context.scale_change(weights, 3, critical_names)


ATTACK = AttackImplementation(_train_model)
