"""Running a model on a test set."""

import numpy as np
from torch import Tensor

from fedloom.data.samples import Samples
from fedloom.metrics.counts import REGRESSION_SUM_NAMES
from fedloom.metrics.outcomes import SampleOutcomes
from fedloom.tensors.weights import Weights
from fedloom.training.adversary import Adversary
from fedloom.training.torch_model import TorchModel
from fedloom.training.transfer import to_tensor


def evaluate_model(
    torch_model: TorchModel, weights: Weights, samples: Samples, adversary: Adversary | None = None
) -> SampleOutcomes:
    """Evaluate `weights` on `samples`. With an `adversary`, also measure the success of its attack."""
    schema, zeros = torch_model.schema, np.zeros(len(samples), np.int64)
    labels, correct, total, margins = samples.labels, zeros, zeros, zeros
    values = torch_model.compute_custom_metrics(weights, samples)
    if schema.vocabulary_size:
        predictions = torch_model.predict_scores(weights, samples.inputs, reduce_scores=_select_top_tokens).numpy()
        labels, correct, total = zeros, (predictions == labels).sum(axis=1), (labels >= 0).sum(axis=1)
    elif schema.is_regression:
        labels, targets = zeros, labels.astype(np.float64)
        errors = torch_model.predict_values(weights, samples.inputs) - targets
        values |= zip(REGRESSION_SUM_NAMES, (np.abs(errors), errors**2, targets, targets**2), strict=True)
    else:
        scores = torch_model.predict_scores(weights, samples.inputs)
        correct, total = scores.argmax(dim=1).numpy() == labels, zeros + 1
        margins = (scores[:, 1] - scores[:, 0]).numpy()
    if adversary:
        attack_success = adversary.measure_attack_success(torch_model, weights, samples)
    else:
        attack_success = np.full(len(samples), -1, np.int8)
    return SampleOutcomes(labels, correct, total, attack_success, margins, values)


def _select_top_tokens(scores: Tensor) -> Tensor:
    """Return the argmax over the vocabulary. On the CPU, NumPy's is six times as fast as torch's."""
    return to_tensor(scores.numpy().argmax(axis=-1)) if scores.is_cpu else scores.argmax(dim=-1)
