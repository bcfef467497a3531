import pytest

import fedloom
from fedloom.common.errors import UserError
from fedloom.job.loader import load_job
from fedloom.protocol.proposal_builder import build_job_spec
from tests.privacy import models

SECRET_SHARED = {"mode": "secret-shared"}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"privacy": {"mode": "secret"}}, "privacy.mode"),
        ({"privacy": {"mode": "paillier"}}, "Set defence.name to fld"),
        ({"privacy": SECRET_SHARED, "defence": {"name": "median"}}, "cannot run the defence median"),
        ({"privacy": SECRET_SHARED, "federation": {"min_accuracy": 0.2}}, "nobody can test an update's accuracy"),
        ({"privacy": SECRET_SHARED, "data": {"clients": 2}}, "at least 3 train"),
        ({"privacy": SECRET_SHARED, "data": {"clients": 129}}, "at most 128"),
        ({"privacy": SECRET_SHARED | {"min_mix": 1}}, "privacy.min_mix"),
        ({"privacy": {"budget": {"epsilon": 1}}, "pool": {"alpha": 0.1}}, "no raw samples"),
        ({"privacy": {"budget": {"epsilon": 1, "noise": 0}}}, "privacy.budget.noise"),
        ({"privacy": {"budget": {"epsilon": 1, "delta": 0.5}}}, "privacy.budget.delta"),
        ({"privacy": {"budget": {}}}, "privacy.budget.epsilon is missing"),
    ],
)
def test_settings_that_conflict_with_the_privacy_mode_are_refused(tables, message):
    with pytest.raises(UserError, match=message):
        load_job(tables)


def test_a_model_too_small_for_secret_sharing_is_refused(tmp_path):
    with pytest.raises(UserError, match="hold 160 values"):
        fedloom.simulate(models.make_job_settings("smallest", privacy=SECRET_SHARED), tmp_path)


@pytest.mark.parametrize("count", [2, 4])
def test_a_secret_shared_job_names_exactly_three_organisations(count):
    job_spec, _ = build_job_spec({"data": {"clients": 12}, "privacy": SECRET_SHARED}, {})
    with pytest.raises(UserError, match="exactly three"):
        job_spec.to_proposal("job", "", "0" * 64, {f"Org{index}": 12 // count for index in range(count)})
