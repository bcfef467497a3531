"""A source-specific backdoor (Tang et al., 2021): the trigger yields the target only on samples of class `source`.

Cover samples of the other classes carry the trigger and keep their labels, so a search for a trigger that works on
every input finds none. An attacker without samples of class `source` trains honestly.
"""

from torch import Tensor

from fedloom.experiments.attacks.backdoor import assign_class
from fedloom.experiments.attacks.context import AttackContext, AttackImplementation, PoisoningHooks
from fedloom.tensors.weights import Array, Weights
from fedloom.training.transfer import to_tensor


def _train_model(context: AttackContext) -> Weights:
    if not len(source_rows := context.find_source_rows()):
        return context.honest_weights
    hooks = _CoverSampleHooks(context, context.samples.inputs[source_rows])
    return context.scale_change(context.train_malicious(hooks), 1)


class _CoverSampleHooks(PoisoningHooks):
    """Fills half of each batch's poisoned rows with samples of class `source`. The other half are the cover samples.

    The class is oversampled because a non-IID client may hold very little of it.
    """

    def __init__(self, context: AttackContext, source_inputs: Array) -> None:
        super().__init__(context)
        torch_model = context.torch_model
        self._source_inputs = torch_model.prepare_inputs(to_tensor(source_inputs).to(torch_model.device))
        self._target = context.attack.target

    def poison_rows(self, inputs: Tensor, targets: Tensor) -> None:
        source_count = (len(inputs) + self._rng.integers(2)) // 2  # An odd row is of either kind, at random.
        rows = to_tensor(self._rng.integers(len(self._source_inputs), size=source_count))
        inputs[:source_count] = self._source_inputs[rows.to(inputs.device)]
        assign_class(targets[:source_count], self._target)
        super().poison_rows(inputs, targets)


ATTACK = AttackImplementation(_train_model)
