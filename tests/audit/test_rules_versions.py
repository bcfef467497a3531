"""The audit recomputes each job under the rules version that its proposal names."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from fedloom.aggregation import RULES, RoundRules
from fedloom.audit import verify
from fedloom.tensors.weights import Weights
from tests.audit.scripted import ScriptedJob

JobFactory = Callable[..., ScriptedJob]
NEW_VERSION = max(RULES) + 1


@pytest.fixture(autouse=True)
def new_rules(monkeypatch: pytest.MonkeyPatch) -> RoundRules:
    """Rules that halve every parameter after version 1's step, registered as `NEW_VERSION`."""

    def step_and_halve(*arguments: Any) -> tuple[Weights, Weights]:
        parameters, optimiser_state = RULES[1].step_parameters(*arguments)
        return {name: tensor / 2 for name, tensor in parameters.items()}, optimiser_state

    monkeypatch.setitem(RULES, NEW_VERSION, replace(RULES[1], step_parameters=step_and_halve))
    return RULES[NEW_VERSION]


def run_job(job: ScriptedJob, **proposal_overrides: Any) -> Path:
    job.start_job(**proposal_overrides)
    job.attest_start()
    job.run_rounds(job.settings.rounds)
    return job.export_bundle(job.name)


def test_jobs_of_two_versions_on_one_ledger_both_pass(job_factory: JobFactory) -> None:
    audits = [verify(run_job(job_factory(rounds=2, rules_version=version))) for version in (1, NEW_VERSION)]
    assert [(audit.failure, audit.recomputed) for audit in audits] == [(None, 2), (None, 2)]
    assert audits[0].model != audits[1].model


def test_a_round_computed_under_another_version_than_proposed_fails(job_factory: JobFactory) -> None:
    bundle = run_job(job_factory(rules_version=NEW_VERSION), rules_version=1)
    assert verify(bundle).failure.startswith("Round 1: Org1, Org2 signed the model ")


def test_an_unknown_version_fails_and_requires_an_upgrade(
    job_factory: JobFactory, monkeypatch: pytest.MonkeyPatch
) -> None:
    bundle = run_job(job_factory(rules_version=NEW_VERSION))
    monkeypatch.delitem(RULES, NEW_VERSION)
    failure = verify(bundle).failure
    assert "Org1's Propose: " in failure and "Upgrade" in failure
