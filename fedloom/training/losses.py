"""The loss functions. None synchronises with the GPU, so all can be captured in a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from fedloom.common.errors import UserError
from fedloom.data.samples import SampleSchema
from fedloom.data.tokenisation import IGNORED_LABEL
from fedloom.job.data import LossSettings

LossFunction = Callable[[Tensor, Tensor], Tensor]

_REGRESSION_LOSSES: dict[str, LossFunction] = {
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "huber": functional.huber_loss,
}


def create_loss_function(settings: LossSettings, schema: SampleSchema, device: torch.device) -> LossFunction:
    """Return the loss as a function of a batch's scores and targets. Class targets may be rows of probabilities."""
    _check_loss_settings(settings, schema)
    if schema.vocabulary_size:
        return compute_next_word_loss
    if schema.is_regression:
        regression_loss = _REGRESSION_LOSSES[settings.loss or "mse"]
        return lambda scores, targets: regression_loss(scores[:, 0], targets)
    if settings.loss != "focal" and not settings.class_weights:
        return functional.cross_entropy
    class_weights = torch.tensor(settings.class_weights or (1.0,) * schema.class_count, device=device)
    class_count = len(class_weights)

    def compute_weighted_loss(scores: Tensor, targets: Tensor) -> Tensor:
        terms = scores.log_softmax(dim=1)
        if settings.loss == "focal":
            terms = terms * (1 - terms.exp()).square()
        terms = terms[:, :class_count] * class_weights
        target_terms = terms * targets[:, :class_count] if targets.dim() == 2 else terms.gather(1, targets[:, None])
        return -target_terms.sum(dim=1).mean()

    return compute_weighted_loss


def compute_next_word_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy over the tokens whose target is not `IGNORED_LABEL`, or 0 if there are none."""
    total = functional.cross_entropy(
        scores.flatten(0, 1), targets.flatten(), ignore_index=IGNORED_LABEL, reduction="sum"
    )
    return total / (targets != IGNORED_LABEL).sum().clamp(min=1)


def _check_loss_settings(settings: LossSettings, schema: SampleSchema) -> None:
    classification_losses = ["cross-entropy"] if schema.vocabulary_size else ["cross-entropy", "focal"]
    supported = list(_REGRESSION_LOSSES) if schema.is_regression else classification_losses
    if settings.loss and settings.loss not in supported:
        raise UserError(
            f"model.loss: {settings.loss} does not suit this job's labels. Choose {' or '.join(supported)}."
        )
    if settings.class_weights and not 1 < len(settings.class_weights) == schema.class_count:
        advice = f"Give {schema.class_count} numbers" if schema.class_count > 1 else "Remove it"
        raise UserError(f"model.class_weights needs one number for each class. {advice}.")
