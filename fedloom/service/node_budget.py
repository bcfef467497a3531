"""A node's privacy budget: creating its account, and the checks that the node and `fedloom check` make for a job."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fedloom.common.errors import UserError
from fedloom.job import TrainSettings
from fedloom.protocol.job_spec import JobSpec
from fedloom.service.config import NodeConfig, NodeEntry, load_config
from fedloom.training.dp.account_file import create_account, read_account
from fedloom.training.dp.budgets import SHORTFALL_REMEDY, open_account, require_opacus
from fedloom.training.dp.model_probe import require_private_model
from fedloom.training.torch_model import TorchModel

if TYPE_CHECKING:
    from fedloom.training.dp.account import PrivacyAccount


def create_accounts(config_path: Path) -> Iterator[str]:
    """Create the missing privacy accounts of the node configuration at `config_path`, yielding a line for each."""
    budgets = {node.budget.account: node.budget for node in load_config(NodeConfig, config_path).nodes if node.budget}
    if not budgets:
        raise UserError(
            f"No node in {config_path} has a budget. Add this line to a [[nodes]] table: "
            'budget = { epsilon = 8, account = "privacy-spent.json" }'
        )
    for path, budget in budgets.items():
        account = open_account(budget, path)
        state = "Created" if create_account(path) else "Kept the existing account"
        yield f"{state} {path}: ε = {account.compute_epsilon():.3f} of {budget.epsilon:g} is spent."


def require_accounts(config: NodeConfig, config_path: Path) -> None:
    """Raise `UserError` unless every privacy account that `config` names exists and can be read."""
    for path in (node.budget.account for node in config.nodes if node.budget):
        if not path.exists():
            raise UserError(
                f"The privacy account {path} is missing, so the spent budget is unknown. Restore it from a backup, or, "
                "if this data has never been used under a budget, run: "
                f"fedloom budget init {shlex.quote(str(config_path))}"
            )
        read_account(path)


def open_node_account(
    node: NodeEntry, node_name: str, job_name: str, job_spec: JobSpec, torch_model: TorchModel
) -> "PrivacyAccount | None":
    """Return the node's account for a job, or None if the node has no budget. Nothing is charged.

    Raise `UserError` if the node's source or the model is incompatible with the budget, or the job needs a budget that
    the node lacks. `torch_model` must still hold its locally built weights.
    """
    budget, job_budget = node.budget, job_spec.privacy.budget
    if not budget:
        if job_budget:
            raise UserError(
                f"Job {job_name} requires differential privacy. Give {node_name} a `budget`, such as: "
                f'budget = {{ epsilon = {job_budget.epsilon:g}, account = "privacy-spent.json" }}'
            )
        return None
    if (source := node.get_source(job_spec.dataset_name, node_name)).hold_out:
        raise UserError(
            f"The node {node_name!r} has a privacy budget, but its source {source} has hold_out, so an aggregator "
            "would test on its rows outside the budget. Remove hold_out from this source, and give the aggregator "
            "other data or none."
        )
    require_opacus()
    from fedloom.training.dp.account import JobScope, PrivacyAccount

    read_account(budget.account)
    require_private_model(torch_model)
    scope = JobScope(job_name, node_name, job_budget, inherits_unattributed_steps=job_spec.rules_version == 1)
    return PrivacyAccount(budget, budget.account, budget.declared_sample_count, scope)


def describe_budget(account: "PrivacyAccount", settings: TrainSettings, sample_count: int) -> str:
    """Return the line of `fedloom check` about `account`. Raise `UserError` if it cannot pay for the next round."""
    if shortfall := account.explain_shortfall(settings, sample_count):
        raise UserError(f"This node cannot train even one round: {shortfall}. {SHORTFALL_REMEDY}")
    count_text = (
        f"the declared sample count, {account.declared_sample_count:,}"
        if account.declared_sample_count
        else "a noisy sample count"
    )
    return (
        f"  It trains with DP-SGD, at noise = {account.noise:g} and clip = {account.clip:g}, and publishes "
        f"{count_text}. It has spent {account.describe_spending()}."
    )
