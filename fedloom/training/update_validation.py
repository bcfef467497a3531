"""An organisation's validation of one update. It may run the model, so machines may differ, and a vote decides."""

from fedloom.aggregation.rules import get_rules
from fedloom.aggregation.secure.grouping import find_metadata_error
from fedloom.common.reasons import Reason, ReasonCode
from fedloom.data.samples import Samples
from fedloom.job import BaseJob
from fedloom.metrics.counts import MIN_RELEASED_SAMPLES
from fedloom.metrics.rejection_reasons import BUDGET_SPENT_REASON
from fedloom.tensors.update import Update, apply_update, find_update_error
from fedloom.tensors.weights import Layout, Weights
from fedloom.training.dp.budgets import is_withheld
from fedloom.training.evaluation import evaluate_model
from fedloom.training.torch_model import TorchModel


def validate_update(
    job: BaseJob, torch_model: TorchModel, previous_weights: Weights, update: Update, held_out: Samples | None
) -> str | None:
    """Return the reason why an organisation with the data `held_out` rejects `update`, or None if it is valid."""
    return check_format(job, torch_model.layout, previous_weights, update) or check_accuracy(
        job, torch_model, previous_weights, update, held_out
    )


def check_format(job: BaseJob, layout: Layout, previous_weights: Weights, update: Update) -> str | None:
    """Return a rejection reason if `update` is withheld or malformed. It runs no model and needs no data."""
    if is_withheld(update):
        return BUDGET_SPENT_REASON
    if job.privacy.secret_shared:
        return find_metadata_error(update)
    return find_update_error(layout, previous_weights, update)


def check_accuracy(
    job: BaseJob, torch_model: TorchModel, previous_weights: Weights, update: Update, held_out: Samples | None
) -> str | None:
    """Return a rejection reason if the client's model is below `federation.min_accuracy` on `held_out`.

    This is the only check that depends on the organisation. `update` must have passed `check_format`.
    """
    if held_out and runs_accuracy_test(job, held_out):
        client_weights = apply_update(torch_model.layout, previous_weights, update)
        accuracy = evaluate_model(torch_model, client_weights, held_out).accuracy
        if accuracy < job.federation.min_accuracy:
            return Reason(ReasonCode.MEASURED_ACCURACY, accuracy, job.federation.min_accuracy)
    return None


def runs_accuracy_test(job: BaseJob, held_out: Samples | None) -> bool:
    """Return whether `check_accuracy` runs the model: it needs a threshold above zero, and enough held-out samples."""
    return bool(job.federation.min_accuracy and held_out and len(held_out) >= MIN_RELEASED_SAMPLES)


def encode_ballot_reason(reason: str, rules_version: int, max_bytes: int) -> str:
    """Return what a ballot stores for `reason`. The whole network reads ballots, so it has no measured accuracy.

    Only a tensor's name or shape can exceed `max_bytes`, and the ballot then says `ReasonCode.MALFORMED`.
    """
    if isinstance(reason, Reason) and reason.code is ReasonCode.MEASURED_ACCURACY:
        reason = Reason(ReasonCode.BELOW_MIN_ACCURACY)
    encode = get_rules(rules_version).encode_ballot_reason
    return encoded if len((encoded := encode(reason)).encode()) <= max_bytes else encode(Reason(ReasonCode.MALFORMED))
