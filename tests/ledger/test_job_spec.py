"""A job spec's round trip through a proposal, under each rules version."""

import json

import pytest

from fedloom.aggregation import LATEST_RULES_VERSION, RULES
from fedloom.common.errors import UserError
from fedloom.job import SHARED_SETTINGS, Job
from fedloom.protocol.job_spec import JobSpec

JOB = Job(rounds=3, data={"clients": 3})
NODE_COUNTS = {"Org1": 2, "Org2": 1}
OTHER_VERSION = LATEST_RULES_VERSION + 1


@pytest.fixture
def job_spec():
    return JobSpec(
        dataset="synthetic",
        model="tiny",
        samples={"shape": (4,), "dtype": "float32", "classes": 2},
        layout="0" * 64,
        model_bytes=40,
        start="seed",
        clients=3,
        **{name: getattr(JOB, name) for name in SHARED_SETTINGS},
    )


@pytest.fixture
def proposal(job_spec):
    return job_spec.to_proposal("job", "A test", "1" * 64, NODE_COUNTS)


def test_a_new_proposal_names_the_latest_rules_outside_its_settings(job_spec, proposal):
    assert proposal.rules_version == job_spec.rules_version == LATEST_RULES_VERSION
    assert "rules" not in proposal.settings
    assert JobSpec.from_proposal(proposal) == job_spec


def test_a_spec_keeps_any_registered_rules_version_of_its_proposal(proposal, monkeypatch):
    other_proposal = proposal.model_copy(update={"rules_version": OTHER_VERSION})
    with pytest.raises(UserError, match=f"names rules {OTHER_VERSION}, but this release has 1.* Upgrade"):
        JobSpec.from_proposal(other_proposal)
    monkeypatch.setitem(RULES, OTHER_VERSION, RULES[LATEST_RULES_VERSION])
    for expected in (other_proposal, proposal):
        job_spec = JobSpec.from_proposal(expected)
        assert job_spec.rules_version == expected.rules_version
        assert job_spec.to_proposal("job", "A test", "1" * 64, NODE_COUNTS) == expected
        with pytest.raises(UserError, match="contradicts its proposal"):
            JobSpec.from_proposal(expected.model_copy(update={"rounds": 4}))


@pytest.mark.parametrize("key", ["rules_version", "_rules_version", "client_count"])
def test_the_settings_take_no_key_that_only_the_code_knows(proposal, key):
    settings = json.dumps(json.loads(proposal.settings) | {key: 1})
    with pytest.raises(UserError, match=key):
        JobSpec.from_proposal(proposal.model_copy(update={"settings": settings}))


def test_the_job_has_the_shared_settings_and_no_dataset_or_model(job_spec):
    job = job_spec.to_job()
    assert (job.client_count, job.rounds, job.defence) == (3, 3, JOB.defence)
    assert not hasattr(job, "data")
    assert not hasattr(job, "model")
