"""DP-SGD and the privacy account."""

import tomllib

import numpy as np
import pytest
import tomli_w
import torch

import fedloom
from fedloom.common.errors import UserError
from fedloom.data.samples import Samples
from fedloom.experiments.setup import set_up_experiment
from fedloom.job import TrainSettings
from fedloom.job.loader import load_job
from fedloom.job.privacy import BudgetSettings
from fedloom.metrics.rejection_reasons import BUDGET_SPENT_REASON
from fedloom.training.dp.account_file import create_account
from scripts.drills.cluster import NODES, create_cluster
from tests.privacy import models

opacus = pytest.importorskip("opacus")

from fedloom.training.dp import sgd  # noqa: E402
from fedloom.training.dp.account import PrivacyAccount  # noqa: E402

TWO_ROUND_BUDGET = {"epsilon": 2.9, "noise": 2.0}
"""A budget for two rounds of two steps each, at a sampling rate of 0.5."""


@pytest.fixture(scope="module")
def experiment():
    return set_up_experiment(load_job(models.make_job_settings() | {"model": {"name": "mlp"}}))


def compute_weight_change(experiment, samples, budget, path, **train):
    settings = TrainSettings(**{"steps": 1, "batch_size": len(samples), "learning_rate": 1.0} | train)
    create_account(path)
    trained = sgd.fit_with_dp_sgd(
        experiment.torch_model,
        experiment.initial_weights,
        samples,
        settings,
        PrivacyAccount(budget, path),
        len(samples),
    )
    return np.concatenate([(trained[name] - initial).ravel() for name, initial in experiment.initial_weights.items()])


@pytest.mark.filterwarnings("ignore")
def test_the_spent_epsilon_matches_opacus_and_is_persisted(tmp_path):
    budget, reference = BudgetSettings(epsilon=10), opacus.accountants.PRVAccountant()
    create_account(tmp_path / "account")
    for rate, count in ((0.01, 100), (0.05, 30), (0.01, 50)):
        assert PrivacyAccount(budget, tmp_path / "account").try_spend(rate, count)
        reference.history.append((1.0, rate, count))
    spent = PrivacyAccount(budget, tmp_path / "account").compute_epsilon()

    assert spent == pytest.approx(reference.get_epsilon(1e-5), abs=1e-3)
    assert not PrivacyAccount(budget, tmp_path / "account").try_spend(0.5, 1000)
    assert PrivacyAccount(budget, tmp_path / "account").compute_epsilon() == spent


@pytest.mark.parametrize("content", ["", "{}", '{"steps": [[1.0, 0.1, -5]]}'])
def test_a_damaged_account_is_not_treated_as_empty(tmp_path, content):
    (tmp_path / "account").write_text(content)
    with pytest.raises(UserError, match="Restore it"):
        PrivacyAccount(BudgetSettings(epsilon=10), tmp_path / "account").try_spend(0.1, 1)


def test_the_noise_has_the_stated_deviation_and_ignores_global_seeds(experiment, tmp_path):
    budget, samples = BudgetSettings(epsilon=1e6, noise=3, clip=0.5), experiment.clients[0]
    changes = []
    for _ in range(2):
        torch.manual_seed(1)
        np.random.seed(1)
        changes.append(compute_weight_change(experiment, samples, budget, tmp_path / "account") * len(samples))
    assert np.std(changes[0] - changes[1]) == pytest.approx(1.5 * 2**0.5, rel=0.03)


@pytest.mark.parametrize("extreme", [1e6, 1e38])
def test_no_sample_moves_the_model_further_than_the_clip(experiment, tmp_path, monkeypatch, extreme):
    monkeypatch.setattr(sgd, "_add_noise", lambda gradient_sum, budget: gradient_sum)
    samples = experiment.clients[0]
    regular_samples = Samples(samples.inputs.astype(np.float32) / 255, samples.labels)
    outlier_samples = Samples(
        np.concatenate([regular_samples.inputs[:-1], np.full_like(regular_samples.inputs[-1:], extreme)]),
        samples.labels,
    )
    budget = BudgetSettings(epsilon=1e6, clip=0.1)

    without_outlier, with_outlier = (
        compute_weight_change(experiment, s, budget, tmp_path / "account") * len(s)
        for s in (regular_samples[:-1], outlier_samples)
    )

    assert np.linalg.norm(without_outlier) > 0.1
    assert np.linalg.norm(with_outlier - without_outlier) <= 0.1001


def test_a_step_with_an_empty_batch_still_adds_noise(experiment, tmp_path):
    assert compute_weight_change(
        experiment, experiment.clients[0], BudgetSettings(epsilon=1e6), tmp_path / "a", batch_size=1, steps=12
    ).all()


def test_a_model_with_batch_norm_is_refused_before_anything_is_spent(tmp_path):
    with pytest.raises(UserError, match="Use GroupNorm"):
        fedloom.simulate(
            models.make_job_settings("normalised", privacy={"budget": {"epsilon": 9}}), tmp_path, workers=1
        )
    assert not list(tmp_path.glob("privacy/*.json"))


def test_a_model_learns_under_a_budget(tmp_path):
    job = {"rounds": 4, "data": {"clients": 3}, "model": {"name": "cnn"}, "defence": {"name": "none"}}
    job |= {"train": {"learning_rate": 1.0}, "privacy": {"budget": {"epsilon": 8}}}
    assert fedloom.simulate(job, tmp_path, workers=1).rounds[-1].accuracy > 0.3


@pytest.mark.parametrize("mode", ["plain", "secret-shared"])
def test_clients_stop_at_their_budget_and_the_report_says_what_they_spent(tmp_path, mode):
    job = models.make_job_settings(
        rounds=3, privacy={"mode": mode, "budget": TWO_ROUND_BUDGET}, defence={"name": "none"}
    )
    result = fedloom.simulate(job, tmp_path, workers=1)

    assert [len(round_result.accepted) for round_result in result.rounds] == [6, 6, 0]
    assert set(result.rounds[2].rejected.values()) == {BUDGET_SPENT_REASON}
    assert result.rounds[2].model_sha256 == result.rounds[1].model_sha256
    assert len(result.epsilon) == 6
    assert all(2 < spent <= 2.9 for spent in result.epsilon.values())
    assert f"ε = {result.epsilon['0']:.3f}" in (tmp_path / "report.html").read_text()


def test_a_node_carries_its_spending_across_jobs_and_contributes_nothing_to_a_pool(embedded_network, tmp_path):
    create_account(path := tmp_path / "account.json")
    account = PrivacyAccount(BudgetSettings(**TWO_ROUND_BUDGET), path)
    assert account.try_spend(0.5, 2)
    initial_epsilon = account.compute_epsilon()
    job = models.make_job_settings(clients=3, defence={"name": "none"}, pool={"alpha": 0.2, "difficulty": 1})
    with create_cluster(embedded_network, job, tmp_path / "cluster") as cluster:
        (service,) = cluster.list_services("Org1", NODES)
        config = tomllib.loads(service.config.read_text())
        config["nodes"][0]["budget"] = TWO_ROUND_BUDGET | {"account": str(path), "declared_sample_count": 64}
        service.config.write_text(tomli_w.dumps(config))
        cluster.start_services()
        cluster.propose_job()
        assert (cluster.wait_for_final_round(1).permitted, cluster.wait_for_final_round(2).refused) == (
            [0, 1, 2],
            {0: BUDGET_SPENT_REASON},
        )
        assert cluster.ledger.get_pool().accepted == [1, 2]
        assert cluster.ledger.get_pool().offers[0].refusal == "pool_under_budget"
        assert f"has spent ε = {account.compute_epsilon():.3f}" in cluster.read_log("Org1", NODES)
    assert initial_epsilon < account.compute_epsilon() <= TWO_ROUND_BUDGET["epsilon"]
