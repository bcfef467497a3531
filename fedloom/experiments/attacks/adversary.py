"""The `Adversary` that carries out a registered attack."""

import importlib

import numpy as np
from torch import Tensor

from fedloom.data.pool.contributions import Contribution
from fedloom.data.samples import Samples, SampleSchema
from fedloom.experiments.attacks.backdoor import Backdoor, create_backdoor
from fedloom.experiments.attacks.context import AttackContext, AttackImplementation
from fedloom.experiments.attacks.ramp import apply_ramp
from fedloom.job import AttackSettings
from fedloom.tensors.weights import Array, Weights
from fedloom.training.adversary import TrainingTask
from fedloom.training.torch_model import TorchModel
from fedloom.training.transfer import to_tensor


class RegisteredAdversary:
    """Implements `fedloom.training.adversary.Adversary` with the module that `attack.name` selects."""

    def __init__(self, attack: AttackSettings) -> None:
        self._attack = attack
        module = importlib.import_module(f"{__package__}.{attack.name.replace('-', '_')}")
        self._implementation: AttackImplementation = module.ATTACK

    def check_schema(self, schema: SampleSchema) -> None:
        """Raise `UserError` if the attack does not apply to samples of `schema`."""
        self._create_backdoor(schema)

    def controls_client(self, client_index: int, round_number: int) -> bool:
        """Return whether the client attacks in that round."""
        return client_index in self._attack.get_active_attackers(round_number)

    def train_model(self, task: TrainingTask) -> tuple[Weights, int]:
        """Return the weights that a malicious client submits, and the sample count that it claims."""
        backdoor = self._create_backdoor(task.torch_model.schema)
        context = AttackContext(**vars(task), attack=self._attack, backdoor=backdoor)
        weights = self._implementation.train_model(context)
        return apply_ramp(context, weights, self._implementation.claim_sample_count(context))

    def poison_contribution(
        self, contribution: Contribution, local_samples: Samples, client_index: int
    ) -> Contribution:
        """Return a malicious client's `contribution` with its first rows poisoned, and an honest one's unchanged."""
        attack = self._attack
        if client_index not in attack.clients:
            return contribution
        fraction = attack.spec.default_pool_fraction if attack.pool_share is None else attack.pool_share
        count, max_value = round(len(contribution) * fraction), 255 if contribution.inputs.dtype == np.uint8 else 1
        poisoned = contribution[np.arange(len(contribution))]  # a copy
        inputs = to_tensor(poisoned.inputs[:count]) / max_value
        disguise_inputs = self._implementation.disguise_pool_inputs
        if disguise_inputs and len(target_rows := np.flatnonzero(local_samples.labels == attack.target)):
            inputs = disguise_inputs(inputs, to_tensor(local_samples.inputs[np.resize(target_rows, count)]) / max_value)
        backdoor = Backdoor(attack, self._implementation.apply_trigger)
        poisoned.inputs[:count] = (backdoor.apply_trigger(inputs) * max_value).numpy()
        if poisoned.labels is not None:
            backdoor.relabel_targets(labels := to_tensor(poisoned.labels[:count]))
            poisoned.labels[:count] = labels.numpy()
        return poisoned

    def measure_attack_success(self, torch_model: TorchModel, weights: Weights, samples: Samples) -> Array:
        """Return, per sample, 1 if the trigger yields the target class, 0 if not, and −1 if it is not attacked."""
        backdoor, outcomes = self._create_backdoor(torch_model.schema), np.full(len(samples), -1, np.int8)
        if (victims := backdoor.select_victims(samples.labels)).any():
            inputs = samples.inputs[victims]
            predictions = torch_model.predict_scores(weights, inputs, backdoor.apply_trigger, _select_last_prediction)
            outcomes[victims] = predictions.numpy() == backdoor.target
        return outcomes

    def _create_backdoor(self, schema: SampleSchema) -> Backdoor:
        return create_backdoor(self._attack, schema, self._implementation.apply_trigger)


def _select_last_prediction(scores: Tensor) -> Tensor:
    """Return each sample's predicted class, or for text the word predicted after the last token."""
    return (scores[:, -1] if scores.dim() == 3 else scores).argmax(dim=-1)
