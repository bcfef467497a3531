"""When `TorchModel.run_optimised` restarts a loop without channels-last tensors, and when it must not."""

import numpy as np
import pytest
import torch

from fedloom import UserError
from fedloom.data.samples import Samples, SampleSchema
from fedloom.job import TrainSettings
from fedloom.tensors import weights
from fedloom.training import devices
from fedloom.training.loop import fit
from fedloom.training.torch_model import PREDICTION_BATCH_SIZE, TorchModel

SCHEMA = SampleSchema(shape=(3, 4, 4), dtype="float32", class_count=2)
RNG = np.random.default_rng(0)
SAMPLES = Samples(RNG.random((3 * PREDICTION_BATCH_SIZE, *SCHEMA.shape), np.float32), RNG.integers(0, 2, 300))
STEP_COUNT = 6


@pytest.fixture
def torch_model():
    with devices.limit_threads(1):
        torch_model = TorchModel("tests.core.models:ScriptedModule", SCHEMA, torch.device("cpu"), seed=0)
        torch_model.module.call_count = 0
        yield torch_model


def train_model(torch_model, initial_weights):
    settings = TrainSettings(steps=STEP_COUNT, batch_size=8)
    return weights.to_bytes(fit(torch_model, initial_weights, SAMPLES, settings, seed=1))


def require_contiguous(features, _):
    if not features.is_contiguous():
        raise RuntimeError("features must be contiguous")


def fail_from_batch(first_failing_index):
    def check_features(_, batch_index):
        if batch_index >= first_failing_index:
            raise RuntimeError("a bug in the module")

    return check_features


@pytest.mark.parametrize(
    ("check_features", "expected_call_count"),
    [
        (require_contiguous, 1 + STEP_COUNT),
        (lambda features, _: features.view(len(features), -1), 1 + STEP_COUNT),
        (lambda features, batch_index: batch_index == 2 and features.view(len(features), -1), 3 + STEP_COUNT),
    ],
    ids=["any error in the first batch", "view in the first batch", "view in a rare branch"],
)
def test_a_module_that_rejects_channels_last_trains_as_if_it_was_never_tried(
    torch_model, check_features, expected_call_count
):
    initial_weights, torch_model.module.check_features = torch_model.get_weights(), check_features
    actual = train_model(torch_model, initial_weights)
    assert torch_model.module.call_count == expected_call_count
    assert torch_model.module.features[0].weight.is_contiguous(memory_format=torch.channels_last)

    torch_model.module.to(memory_format=torch.contiguous_format)
    torch_model._channels_last = False
    assert actual == train_model(torch_model, initial_weights)


def test_a_compatible_module_runs_no_extra_batch(torch_model):
    train_model(torch_model, torch_model.get_weights())
    assert torch_model.module.call_count == STEP_COUNT


@pytest.mark.parametrize(("failing_index", "expected_call_count"), [(0, 2), (1, 2), (STEP_COUNT - 1, STEP_COUNT)])
def test_an_unrelated_error_repeats_at_most_the_first_batch(torch_model, failing_index, expected_call_count):
    torch_model.module.check_features = fail_from_batch(failing_index)
    with pytest.raises(UserError, match="The model failed: RuntimeError: a bug in the module"):
        train_model(torch_model, torch_model.get_weights())
    assert torch_model.module.call_count == expected_call_count


def test_prediction_falls_back_in_the_same_way(torch_model):
    module, initial_weights = torch_model.module, torch_model.get_weights()
    module.check_features = require_contiguous
    assert len(torch_model.predict_scores(initial_weights, SAMPLES.inputs)) == len(SAMPLES)
    assert module.call_count == 1 + 3

    module.check_features, module.call_count = fail_from_batch(2), 0
    with pytest.raises(UserError, match="a bug in the module"):
        torch_model.predict_scores(initial_weights, SAMPLES.inputs)
    assert module.call_count == 3
