"""The edge-case backdoor (Wang et al., 2020): mislabel rare samples of one class, which no other client trains on.

The paper takes them from other datasets. Here they are samples of the `source` class, rotated by 90 degrees.
"""

import numpy as np
from torch import Tensor

from fedloom.data.samples import Samples
from fedloom.experiments.attacks.context import DEFAULT_POISONED_FRACTION, AttackContext, AttackImplementation
from fedloom.tensors.weights import Weights
from fedloom.training.loop import TrainingHooks
from fedloom.training.transfer import to_tensor


def _train_model(context: AttackContext) -> Weights:
    samples, attack = context.samples, context.attack
    source_rows = context.find_source_rows()
    fraction = min(attack.poisoned_share or DEFAULT_POISONED_FRACTION, 0.99)
    edge_case_count = 1 + int(len(samples) * fraction / (1 - fraction))
    edge_cases = samples[np.resize(source_rows if len(source_rows) else np.arange(len(samples)), edge_case_count)]
    context.backdoor.relabel_targets(labels := to_tensor(edge_cases.labels))
    inputs = context.backdoor.apply_trigger(to_tensor(edge_cases.inputs))
    mixed = Samples(np.concatenate([samples.inputs, inputs.numpy()]), np.concatenate([samples.labels, labels.numpy()]))
    return context.scale_change(context.train_malicious(TrainingHooks(), samples=mixed), 1)


def _rotate_inputs(inputs: Tensor) -> Tensor:
    """Rotate images by 90 degrees, keeping their shape. Feature vectors are reversed."""
    return inputs.flip(-1).mT.reshape(inputs.shape) if inputs.dim() > 2 else inputs.flip(-1)


ATTACK = AttackImplementation(_train_model, apply_trigger=_rotate_inputs)
