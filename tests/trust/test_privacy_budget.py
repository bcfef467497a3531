"""A node spends no more than the job's budget and its own, and publishes nothing that the account does not record."""

import json
import multiprocessing
import shutil
import tomllib
from collections import Counter

import numpy as np
import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import fedloom
from fedloom.common.errors import UserError
from fedloom.job.privacy import BudgetSettings
from fedloom.metrics.rejection_reasons import BUDGET_SPENT_REASON
from fedloom.training.dp.account_file import create_account, read_account
from fedloom_cli.main import app
from fedloom_node.service import run_service
from scripts.drills.cluster import AGGREGATOR, NODES, create_cluster
from tests.privacy import models

pytest.importorskip("opacus")

from fedloom.training.dp import accounting
from fedloom.training.dp.account import JobScope, PrivacyAccount

NODE_BUDGET = BudgetSettings(epsilon=50)
TWO_ROUND_BUDGET = BudgetSettings(epsilon=2.9, noise=2.0)
"""A budget for two rounds of two steps each, at a sampling rate of 0.5."""


class StopJobError(Exception):
    """Raised by `stop_job`."""


def stop_job(record):
    raise StopJobError


def invoke_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def edit_toml(path, edit):
    content = tomllib.loads(path.read_text())
    edit(content)
    path.write_text(tomli_w.dumps(content))


def make_private_job(clients=3, rounds=3, **budget):
    privacy = {"budget": TWO_ROUND_BUDGET.model_dump() | budget}
    return models.make_job_settings(clients=clients, rounds=rounds, defence={"name": "none"}, privacy=privacy)


def open_job_account(path, job_name="job", job_budget=TWO_ROUND_BUDGET, node_budget=NODE_BUDGET, **scope):
    return PrivacyAccount(node_budget, path, job=JobScope(job_name, "node", job_budget, **scope))


def count_affordable_rounds(account):
    return sum(account.try_spend(0.5, 2) for _ in range(6))


@pytest.fixture
def account_path(tmp_path):
    create_account(path := tmp_path / "account.json")
    return path


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Create `init`'s project, with a linear model and a budget whose account does not exist."""
    invoke_command("init", tmp_path)
    monkeypatch.chdir(tmp_path)

    def add_budget(config):
        config["nodes"][0]["budget"] = {"epsilon": 8, "account": "spent.json"}
        for source in config["nodes"][0]["datasets"].values():
            source.pop("hold_out", None)

    edit_toml(tmp_path / "node.toml", add_budget)
    edit_toml(tmp_path / "job.toml", lambda job: job.update(model={"name": "linear"}, train={"batch_size": 32}))
    return tmp_path


def test_nodes_stop_at_the_jobs_budget_after_a_restart_and_publish_a_noisy_sample_count(network, tmp_path):
    node_budgets = {
        "Org1": {"epsilon": 50, "noise": 0.5, "declared_sample_count": 64},
        "Org2": {"epsilon": 0.1, "noise": 500.0},
        "Org3": {"epsilon": 50, "declared_sample_count": 64},
    }
    with create_cluster(network, make_private_job(), tmp_path) as cluster:
        for organisation, budget in node_budgets.items():
            (service,) = cluster.list_services(organisation, NODES)
            budget["account"] = str(tmp_path / f"{organisation}.json")
            edit_toml(service.config, lambda config, budget=budget: config["nodes"][0].update(budget=budget))
            invoke_command("budget", "init", service.config)
        cluster.start_services(None, AGGREGATOR)
        cluster.start_services("Org1", NODES)
        cluster.start_services("Org2", NODES)
        cluster.propose_job()
        cluster.wait_until(lambda: 0 in cluster.ledger.get_round(1).submitted)  # The round still waits for Org3.
        cluster.start_services("Org1", NODES)
        cluster.start_services("Org3", NODES)

        assert [0 in cluster.wait_for_final_round(number).permitted for number in (1, 2, 3)] == [True, True, False]
        assert cluster.wait_for_final_round(3).refused[0] == BUDGET_SPENT_REASON
        assert "above the job's epsilon = 2.9" in cluster.read_log("Org1", NODES)
        submissions = [
            submission for number in (1, 2, 3) for submission in cluster.ledger.get_round(number).submissions
        ]

    assert read_account(tmp_path / "Org1.json").count_steps() == {(2.0, 0.5): 4}
    (sample_count,) = {submission.sample_count for submission in submissions if submission.client_index == 1}
    assert sample_count >= 300  # The noise's deviation, which is the floor. The node has 64 samples.
    expected_counts = {(300.0, 1.0): 1, (500.0, 32 / sample_count): 3 * -(-sample_count // 32)}
    assert read_account(tmp_path / "Org2.json").count_steps() == expected_counts


def test_the_noisy_count_has_the_deviation_that_is_charged(tmp_path):
    sample_counts = []
    for index in range(200):
        create_account(path := tmp_path / f"{index}.json")
        sample_counts.append(open_job_account(path, job_budget=BudgetSettings(epsilon=3)).release_sample_count(1000))

    assert read_account(path).count_steps() == {(10.0, 1.0): 1}
    assert np.std(sample_counts) == pytest.approx(10, rel=0.35)  # Seven standard errors.
    assert np.mean(sample_counts) == pytest.approx(1000, abs=5)


def test_each_job_has_its_own_budget_within_the_nodes(account_path):
    node_budget = BudgetSettings(epsilon=4.2)  # Five rounds.
    accounts = [open_job_account(account_path, name, node_budget=node_budget) for name in "abac"]
    assert list(map(count_affordable_rounds, accounts)) == [2, 2, 0, 1]


def test_the_jobs_delta_is_enforced(account_path):
    job_budget = TWO_ROUND_BUDGET.model_copy(update={"delta": 1e-8})
    assert count_affordable_rounds(open_job_account(account_path, job_budget=job_budget)) == 1


def test_a_job_that_predates_job_records_is_charged_with_the_unattributed_steps(account_path):
    account_path.write_text(json.dumps({"format": 1, "steps": [[2.0, 0.5, 2]]}))
    assert count_affordable_rounds(open_job_account(account_path, "new")) == 2
    assert count_affordable_rounds(open_job_account(account_path, "old", inherits_unattributed_steps=True)) == 1
    assert read_account(account_path).count_steps() == {(2.0, 0.5): 8}


def test_processes_that_share_an_account_under_two_names_never_overspend(account_path):
    (alias := account_path.with_name("alias.json")).symlink_to(account_path)
    accounts = [open_job_account(path) for path in (account_path, alias) * 2]
    with multiprocessing.get_context("fork").Pool(4) as pool:
        assert sum(pool.map(count_affordable_rounds, accounts, chunksize=1)) == 2
    assert alias.is_symlink()


@pytest.mark.parametrize(
    ("job_values", "expected"),
    [((0.1, 1e9), (1.5, 0.5)), ((3.0, 0.25), (3.0, 0.25)), ((1.5, 1e-300), (1.5, 1e-6))],
)
def test_a_job_can_only_raise_the_noise_and_lower_the_clip(account_path, job_values, expected):
    job_budget = BudgetSettings(epsilon=1e9, noise=job_values[0], clip=job_values[1])
    account = open_job_account(account_path, "job", job_budget, BudgetSettings(epsilon=1, noise=1.5, clip=0.5))
    assert (account.noise, account.clip) == expected
    assert not account.try_spend(0.5, 2)


@settings(max_examples=40)
@given(
    noise=st.sampled_from([0.1, 0.7, 2.0, 1000.0]),
    sampling_rate=st.sampled_from([1e-9, 0.001, 0.5, 1.0]),
    step_count=st.sampled_from([1, 1000, 10**9, 10**13]),
    delta=st.sampled_from([5e-324, 1e-12, 1e-8, 0.01]),
)
def test_any_values_of_a_proposer_give_a_bound(noise, sampling_rate, step_count, delta):
    step_counts = Counter({(noise, sampling_rate): step_count})
    epsilon = accounting.compute_epsilon(step_counts, delta)
    assert 0 <= epsilon < float("inf")
    assert accounting.is_within_budget(step_counts, epsilon, delta)
    assert not accounting.is_within_budget(step_counts, epsilon - 1e-3 * (1 + epsilon), delta)


@pytest.mark.parametrize("start_job", [fedloom.simulate, fedloom.run])
def test_a_job_whose_budget_allows_no_round_is_refused(tmp_path, start_job):
    with pytest.raises(UserError, match=r"no client even one round.* above the job's epsilon = 0\.5\. Raise epsilon"):
        start_job(make_private_job(epsilon=0.5), tmp_path)


def test_a_refused_job_runs_in_the_same_directory_with_a_larger_budget(tmp_path):
    with pytest.raises(UserError, match="even one round"):
        fedloom.simulate(make_private_job(epsilon=0.5), tmp_path, workers=1)
    assert len(fedloom.simulate(make_private_job(rounds=1), tmp_path, workers=1).rounds[0].accepted) == 3


@pytest.mark.parametrize("deleted_path", ["privacy", "privacy/client-1.json"])
@pytest.mark.parametrize("has_marker", [True, False], ids=["current", "stored by the release"])
def test_a_simulation_does_not_resume_without_its_accounts(tmp_path, deleted_path, has_marker):
    with pytest.raises(StopJobError):
        fedloom.simulate(make_private_job(), tmp_path, workers=1, on_round=stop_job)
    shutil.move(tmp_path / deleted_path, tmp_path / "backup")
    if not has_marker:
        (tmp_path / ".unfinished/accounts-created").unlink()

    with pytest.raises(UserError, match=r"client-\d\.json is missing"):
        fedloom.simulate(make_private_job(), tmp_path, workers=1)

    shutil.move(tmp_path / "backup", tmp_path / deleted_path)
    assert [len(record.accepted) for record in fedloom.simulate(make_private_job(), tmp_path).rounds] == [3, 3, 0]


def test_a_run_creates_its_accounts_and_does_not_resume_without_them(tmp_path):
    with pytest.raises(StopJobError):
        fedloom.run(make_private_job(), tmp_path, on_round=stop_job)
    (tmp_path / "organisations/privacy/client-2.json").unlink()

    with pytest.raises(UserError, match=r"client-2\.json is missing"):
        fedloom.run(make_private_job(), tmp_path)


@pytest.mark.parametrize("delete", [lambda path: path.unlink(), lambda path: shutil.rmtree(path.parent)])
def test_an_account_that_is_deleted_while_in_use_is_an_error(account_path, delete):
    account = open_job_account(account_path)
    assert account.try_spend(0.5, 2)
    delete(account_path)

    with pytest.raises(UserError, match="is missing"):
        account.try_spend(0.5, 2)
    assert not account_path.exists()


def test_a_missing_account_is_an_error_that_prints_the_command_to_create_it(project):
    for start in (lambda: run_service(project / "node.toml"), lambda: invoke_command("check", "node.toml", "job.toml")):
        with pytest.raises(UserError, match=r"is missing.* run: fedloom budget init \S*node\.toml$"):
            start()

    assert invoke_command("budget", "init", "node.toml").startswith("Created")
    assert "publishes a noisy sample count" in invoke_command("check", "node.toml", "job.toml")
    assert read_account(project / "spent.json").steps == []


def test_budget_init_keeps_an_existing_account(project):
    (project / "spent.json").write_text(content := json.dumps({"format": 1, "steps": [[1.5, 0.25, 4]]}))
    assert "ε = 2.149 of 8 is spent" in invoke_command("budget", "init", "node.toml")
    assert (project / "spent.json").read_text() == content


def test_check_says_that_the_jobs_budget_allows_no_round(project):
    invoke_command("budget", "init", "node.toml")
    edit_toml(project / "job.toml", lambda job: job.update(privacy={"budget": {"epsilon": 0.5}}))
    with pytest.raises(UserError, match=r"cannot train even one round.* above the job's epsilon = 0\.5"):
        invoke_command("check", "node.toml", "job.toml")


def test_a_source_under_a_budget_cannot_hold_rows_out(project):
    invoke_command("budget", "init", "node.toml")
    edit_toml(
        project / "node.toml", lambda config: next(iter(config["nodes"][0]["datasets"].values())).update(hold_out=0.2)
    )
    with pytest.raises(UserError, match="Remove hold_out"):
        invoke_command("check", "node.toml", "job.toml")
