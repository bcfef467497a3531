"""An honest proposer claims a seeded start only if others can rebuild it, and the rebuild admits only rounding."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fedloom.common.errors import JobError, UserError
from fedloom.protocol import seeded_start
from fedloom.protocol.proposal_builder import build_job_spec
from fedloom.tensors import weights
from fedloom.training.models import small
from scripts.drills import tiny_job
from scripts.drills.cluster import create_cluster
from tests.trust import start_models


def build_custom_spec(function):
    source = f"{start_models.__name__}:{function.__name__}"
    return source, *build_job_spec({"model": {"name": source}}, {"own": source})


@pytest.fixture
def pretrained_file(tmp_path, monkeypatch):
    save_file({"1.weight": torch.linspace(-1, 1, 640).reshape(10, 64)}, tmp_path / "pretrained")
    monkeypatch.setenv(start_models.PRETRAINED_FILE_VARIABLE, str(tmp_path / "pretrained"))


def test_a_model_that_draws_from_numpy_and_python_is_rebuilt():
    source, job_spec, model = build_custom_spec(start_models.build_from_numpy_and_python)
    assert job_spec.start == "seed"
    assert seeded_start.find_start_mismatch(job_spec, source, model) is None


@pytest.mark.parametrize("function", [start_models.build_from_entropy, start_models.build_from_local_file])
def test_a_model_that_others_cannot_rebuild_is_declared_as_uploaded(function, pretrained_file):
    assert build_custom_spec(function)[1].start == "uploaded"


def test_a_checkpoint_is_declared_as_uploaded():
    job_spec, model = build_job_spec({}, {})
    assert (job_spec.start, build_job_spec({}, {}, model)[0].start) == ("seed", "uploaded")


def test_a_job_with_an_unseeded_model_does_not_stall(embedded_network, tmp_path):
    job = tiny_job.build_job(rounds=1) | {"model": {"name": f"{start_models.__name__}:build_from_entropy"}}
    with create_cluster(embedded_network, job, tmp_path) as cluster:
        cluster.start_services()
        cluster.propose_job()
        assert cluster.wait_for_final_round(1).permitted


def test_a_rebuild_that_another_thread_disturbed_is_repeated_in_a_new_process(monkeypatch):
    job_spec, model = build_job_spec({"model": {"name": "linear"}}, {})
    build_linear = small.build_linear
    disturbed = {"linear": lambda schema: (torch.rand(1), build_linear(schema))[1]}
    monkeypatch.setattr("fedloom.training.models.BUILT_IN_MODELS", disturbed)
    assert weights.to_bytes(seeded_start._build_weights(job_spec, "linear")) != model
    assert seeded_start.find_start_mismatch(job_spec, "linear", model) is None


@pytest.mark.parametrize(
    ("expected", "proposed", "is_equal"),
    [
        (np.float32([0.1, 1e-9]), np.float32([0.1 + 2e-8, 3e-9]), True),
        (np.float32([0.1, 0]), np.float32([0.1, 1e-5]), False),
        (np.float32([0, 0]), np.float32([0, 1e-30]), False),
        (np.float32([0.1, 0]), np.float32([0.1, np.nan]), False),
        (np.float32([0.1, -np.inf]), np.float32([0.2, -np.inf]), False),
        (np.float16([0.1]), np.nextafter(np.float16([0.1]), np.float16(1)), True),
        (np.float16([0.1]), np.float16([0.101]), False),
        (np.int64([10**9]), np.int64([10**9 + 1]), False),
    ],
)
def test_only_rounding_differences_are_tolerated(expected, proposed, is_equal):
    assert (seeded_start._compare_weights({"w": proposed}, {"w": expected}) is None) == is_equal


def test_a_starting_model_that_is_withheld_is_not_approved():
    def fetch_model():
        raise JobError("no store has it")

    job_spec, model = build_job_spec({}, {})
    seeded_start.check_seeded_start(job_spec, "mlp", weights.compute_digest(model), fetch_model)
    with pytest.raises(UserError, match="cannot be fetched"):
        seeded_start.check_seeded_start(job_spec, "mlp", "0" * 64, fetch_model)
