import subprocess
import sys

import pytest

from fedloom import Job, UserError, load_job
from fedloom.common.config import validate_settings
from fedloom.data.samples import SampleSchema
from fedloom.job import SHARED_SETTINGS, LedgerJob
from fedloom.job.client_sampling import sample_clients


def test_a_job_keeps_the_key_order_of_stored_results():
    expected = (
        "purpose seed rounds target_accuracy device data model train federation pool defence privacy measure attack"
    )
    assert list(Job().model_dump()) == expected.split()


def test_a_ledger_job_samples_the_same_clients_and_has_no_dataset_or_model():
    job = load_job({"seed": 5, "data": {"clients": 40}, "federation": {"sampled_share": 0.25}})
    ledger_job = LedgerJob(clients=40, **{key: getattr(job, key) for key in SHARED_SETTINGS})
    assert (ledger_job.client_count, ledger_job.clients_per_round, ledger_job.min_updates) == (40, 10, 6)
    assert sample_clients(ledger_job, 3, range(40)) == sample_clients(job, 3, range(40))
    assert not any(hasattr(ledger_job, key) for key in ("data", "model", "device"))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"clients": 0}, "clients is 0"),
        ({"clients": 3, "federation": {"min_updates": 4}}, "only 3 clients train"),
        ({"clients": 3, "attack": {"clients": [3]}}, "from 0 to 2"),
        ({"clients": 1001}, "at most 1,000 clients"),
    ],
)
def test_a_ledger_job_is_validated_like_a_job_file(values, message):
    with pytest.raises(UserError, match=message):
        validate_settings(LedgerJob, values, "The job spec")


@pytest.mark.parametrize(
    ("key", "message"), [("clases", r"Did you mean classes\?"), ("class_count", "shape, dtype, classes, ")]
)
def test_an_unknown_key_is_answered_with_stored_keys_and_not_attribute_names(key, message):
    with pytest.raises(UserError, match=message):
        validate_settings(SampleSchema, {"shape": [1], "dtype": "uint8", "classes": 2, key: 2}, "The schema")


def test_loading_a_job_imports_neither_torch_nor_numpy():
    code = "import sys, fedloom; fedloom.load_job({'attack': {}}); assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
