"""Helpers for privacy budgets that can be imported without Opacus."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedloom.common import extras
from fedloom.job.privacy import BudgetSettings
from fedloom.tensors.update import NON_FINITE_EXPONENT, QuantisedTensor, Update

if TYPE_CHECKING:
    from fedloom.training.dp.account import PrivacyAccount

WITHHELD_EXPONENT = NON_FINITE_EXPONENT - 1
"""The sentinel exponent of a withheld update. It is out of range for every other purpose."""
SHORTFALL_REMEDY = "Raise epsilon or noise, or lower train.batch_size, train.epochs or train.steps."


def require_opacus() -> None:
    """Raise `UserError` if Opacus is not installed."""
    extras.require_library("opacus", "privacy", "A privacy budget")


def open_account(budget: BudgetSettings, path: Path, declared_sample_count: int | None = None) -> "PrivacyAccount":
    """Return the privacy account at `path`, outside any job on a ledger."""
    require_opacus()
    from fedloom.training.dp.account import PrivacyAccount

    return PrivacyAccount(budget, path, declared_sample_count)


def mark_withheld(zero_update: Update) -> Update:
    """Return the placeholder that a node submits once its budget is spent, so that the round does not wait for it."""
    changes = {name: QuantisedTensor(change.values, WITHHELD_EXPONENT) for name, change in zero_update.changes.items()}
    return replace(zero_update, changes=changes)


def is_withheld(update: Update) -> bool:
    """Return whether `update` is a placeholder from `mark_withheld`."""
    return all(change.exponent == WITHHELD_EXPONENT for change in update.changes.values())


def get_account_path(output_directory: Path, client_index: int) -> Path:
    """Return the path of a client's privacy account in an experiment."""
    return output_directory / "privacy" / f"client-{client_index}.json"
