"""The privacy accounts of an experiment's clients, in `simulate` and in `run`."""

from pathlib import Path
from typing import TYPE_CHECKING

from fedloom.common.errors import UserError
from fedloom.common.files import write_atomically
from fedloom.experiments.output import JobOutput
from fedloom.experiments.setup import Experiment
from fedloom.metrics.rejection_reasons import BUDGET_SPENT_REASON
from fedloom.metrics.results import Result
from fedloom.training.dp.account_file import create_account, read_account
from fedloom.training.dp.budgets import SHORTFALL_REMEDY, get_account_path, open_account

if TYPE_CHECKING:
    from fedloom.training.dp.account import PrivacyAccount

_MARKER_FILE_NAME = "accounts-created"
"""In the work directory once every client has an account. From then on, a missing account has been deleted."""


def open_client_account(experiment: Experiment, directory: Path, client_index: int) -> "PrivacyAccount | None":
    """Return a client's account under `directory`, or None if the job has no budget.

    One operator holds all of an experiment's data, so each client's sample count is declared public.
    """
    if not (budget := experiment.job.privacy.budget):
        return None
    return open_account(budget, get_account_path(directory, client_index), len(experiment.clients[client_index]))


def prepare_accounts(experiment: Experiment, output: JobOutput, directory: Path) -> None:
    """Create the clients' accounts under `directory` for a job that starts, and require them for one that resumes.

    Raise `UserError` if an account is missing, or if no client can pay for the first round.
    """
    job, marker = experiment.job, output.work_directory / _MARKER_FILE_NAME
    if not job.privacy.budget:
        return
    client_indices = range(job.client_count)
    for client_index in client_indices if marker.exists() else _list_charged_clients(experiment, output.result):
        read_account(get_account_path(directory, client_index))
    for client_index in client_indices:
        create_account(get_account_path(directory, client_index))
    write_atomically(marker, b"")
    if output.result.rounds or output.result.ledger_job:
        return
    shortfall = None
    for client_index in sorted(client_indices, key=lambda index: -len(experiment.clients[index])):
        account = open_client_account(experiment, directory, client_index)
        assert account
        if not (client_shortfall := account.explain_shortfall(job.train, len(experiment.clients[client_index]))):
            return
        shortfall = shortfall or f"for client {client_index}, {client_shortfall}"
    raise UserError(f"privacy.budget allows no client even one round: {shortfall}. {SHORTFALL_REMEDY}")


def record_privacy_spending(experiment: Experiment, result: Result, directory: Path) -> None:
    """Add the ε that each client's account under `directory` has spent to `result`, if the job has a budget."""
    if not (budget := experiment.job.privacy.budget):
        return
    result.epsilon = {
        str(client_index): open_account(budget, get_account_path(directory, client_index)).compute_epsilon()
        for client_index in range(experiment.job.client_count)
    }
    result.notes.append(
        f"Differential privacy: each client has spent between ε = {min(result.epsilon.values()):.3f} and "
        f"ε = {max(result.epsilon.values()):.3f} of its budget of {budget.epsilon:g}, at δ = {budget.delta:g}."
    )


def _list_charged_clients(experiment: Experiment, result: Result) -> set[int]:
    """Return the clients that trained with DP-SGD in a round of `result`."""
    adversary = experiment.adversary
    return {
        int(client)
        for record in result.rounds
        for client in (*record.accepted, *record.rejected)
        if record.rejected.get(client) != BUDGET_SPENT_REASON
        and not (adversary and adversary.controls_client(int(client), record.round))
    }
