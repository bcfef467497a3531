"""The local training loop, the training client and client sampling."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedloom.aggregation import AggregationReport
from fedloom.data.samples import Samples, SampleSchema
from fedloom.job import TrainSettings
from fedloom.job.client_sampling import derive_seed, sample_clients
from fedloom.tensors import weights
from fedloom.tensors.update import make_update
from fedloom.training import devices
from fedloom.training.client import TrainingClient
from fedloom.training.loop import fit, iterate_batches
from fedloom.training.optimisers import create_optimiser_step
from fedloom.training.torch_model import TorchModel
from fedloom.training.update_validation import check_format, validate_update
from tests.core.models import BATCH_NORM_MODEL, build_batch_norm_mlp
from tests.core.synthetic_rounds import make_job

CPU = torch.device("cpu")
RNG = np.random.default_rng(0)
SAMPLES = Samples(RNG.random((200, 64), np.float32), RNG.integers(0, 10, 200))


@pytest.fixture
def torch_model():
    with devices.limit_threads(1):
        yield TorchModel(BATCH_NORM_MODEL, SampleSchema(shape=(64,), dtype="float32", class_count=10), CPU, seed=0)


def list_batches(count, seed=0, **settings):
    return [
        rows.tolist() for rows in iterate_batches(count, TrainSettings(**settings), np.random.default_rng(seed), CPU)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.9},
        {"weight_decay": 0.1},
        {"momentum": 0.5, "weight_decay": 0.1, "proximal": 2.0},
        {"proximal": 2.0},
        {"max_gradient_norm": 0.1},
        {"optimiser": "adam", "weight_decay": 0.1},
        {"optimiser": "adamw", "weight_decay": 0.1},
    ],
    ids=str,
)
def test_training_equals_a_plain_loop_with_torch_optim(options):
    """In double precision, since Adam amplifies the rounding errors of a gradient that should be zero."""
    settings, module = TrainSettings(steps=6, batch_size=16, **options), build_batch_norm_mlp().double()
    torch_model = TorchModel(
        "tests.core.models:build_float64_mlp", SampleSchema(shape=(64,), dtype="float32", class_count=10), CPU, seed=0
    )
    module.load_state_dict(torch_model.module.state_dict())
    global_parameters = [parameter.detach().clone() for parameter in module.parameters()]
    optimiser_type = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[settings.optimiser]
    optimiser_options = {key: options[key] for key in options.keys() & {"momentum", "weight_decay"}}
    optimiser = optimiser_type(module.parameters(), lr=settings.learning_rate, **optimiser_options)
    for rows in list_batches(len(SAMPLES), seed=5, steps=6, batch_size=16):
        optimiser.zero_grad()
        scores = module(torch.tensor(SAMPLES.inputs[rows]).double()).float()
        squared_distance = sum(
            ((p - origin) ** 2).sum() for p, origin in zip(module.parameters(), global_parameters, strict=True)
        )
        loss = torch.nn.functional.cross_entropy(scores, torch.tensor(SAMPLES.labels[rows]))
        (loss + settings.proximal / 2 * squared_distance).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), settings.max_gradient_norm or 1e9)
        optimiser.step()
    trained = fit(torch_model, torch_model.get_weights(), SAMPLES, settings, seed=5)
    for name, tensor in module.state_dict().items():
        np.testing.assert_allclose(trained[name], tensor.numpy(), atol=1e-6, err_msg=name)


def test_adam_in_half_precision_handles_a_zero_gradient():
    parameter = torch.ones(2, dtype=torch.float16)
    apply_step = create_optimiser_step([parameter], TrainSettings(optimiser="adam", learning_rate=0.25))
    apply_step([torch.tensor([0, 1], dtype=torch.float16)])
    assert parameter.tolist() == [1, 0.75]


def test_the_seed_alone_decides_the_result(torch_model):
    initial_weights, settings = torch_model.get_weights(), TrainSettings(batch_size=50, momentum=0.9)
    first, other, repeated = (
        weights.to_bytes(fit(torch_model, initial_weights, SAMPLES, settings, seed)) for seed in (1, 2, 1)
    )
    assert first == repeated != other


def test_the_learning_rate_falls_as_theta_over_t_plus_epsilon():
    settings = TrainSettings(learning_rate=0.6, halving_rounds=4)
    assert [settings.apply_schedule(number).learning_rate for number in (1, 5, 9)] == pytest.approx([0.6, 0.3, 0.2])


@given(st.integers(2, 70), st.integers(2, 20), st.integers(1, 3))
def test_an_epoch_uses_each_sample_once_and_has_no_batch_of_one(count, batch_size, epochs):
    batches = list_batches(count, batch_size=batch_size, epochs=epochs)
    assert Counter(row for rows in batches for row in rows) == dict.fromkeys(range(count), epochs)
    assert all(2 <= len(rows) <= batch_size + 1 for rows in batches)


@given(st.integers(2, 70), st.integers(1, 20), st.integers(1, 30))
def test_a_fixed_number_of_steps_has_full_batches_and_uses_samples_evenly(count, batch_size, steps):
    batches = list_batches(count, batch_size=batch_size, steps=steps)
    use_counts = np.bincount(np.concatenate(batches), minlength=count)
    assert list(map(len, batches)) == [min(batch_size, count)] * steps and np.ptp(use_counts) <= 1


def test_a_single_sample_is_duplicated():
    assert list_batches(1, epochs=2) == list_batches(1, steps=2) == [[0, 0], [0, 0]]


@pytest.mark.parametrize(("defence", "expected_steps"), [("default", [5, 5]), ("fld", [2, 20])])
def test_the_default_defence_gives_all_clients_equal_steps_from_round_two(torch_model, defence, expected_steps):
    client, initial_weights = (
        TrainingClient(make_job(defence, train__batch_size=10), torch_model, None),
        torch_model.get_weights(),
    )

    def count_steps(round_number, previous_report):
        updates = [
            client.train_round(round_number, 0, initial_weights, SAMPLES[:count], previous_report)
            for count in (20, 200)
        ]
        assert [update.sample_count for update in updates] == [20, 200]
        return [update.integer_buffers["2.num_batches_tracked"] for update in updates]

    assert count_steps(1, None) == [2, 20]
    assert count_steps(2, AggregationReport(round_number=1, mean_sample_count=50)) == expected_steps


def test_client_sampling_is_uniform_and_depends_on_the_seed_and_round_alone():
    settings = make_job(data__clients=20, federation__sampled_share=0.25)
    selections = [sample_clients(settings, number, range(20)) for number in range(1, 401)]
    assert all(len(set(indices)) == 5 and indices == sorted(indices) for indices in selections)
    assert all(65 < count < 135 for count in np.bincount(np.concatenate(selections), minlength=20))
    assert sample_clients(settings, 1, reversed(range(20))) == selections[0]
    assert sample_clients(settings.model_copy(update={"seed": 2}), 1, range(20)) != selections[0]
    assert sample_clients(settings, 1, [9, 4]) == [4, 9]


def test_attackers_take_part_in_every_attacked_round():
    settings = make_job(data__clients=50, federation__sampled_share=0.1, attack={"clients": [7, 8], "start_round": 10})
    are_selected = [{7, 8} <= set(sample_clients(settings, number, range(50))) for number in range(1, 20)]
    assert all(are_selected[9:]) and not all(are_selected[:9])


def test_each_purpose_has_a_seed_of_its_own():
    purposes = [("train", 1, 11), ("train", 11, 1), ("select", 1, 11), ("train", 111)]
    assert len({derive_seed(make_job(seed=seed), *purpose) for seed in (1, 2) for purpose in purposes}) == 8


def test_bfloat16_takes_nearly_the_same_step_and_keeps_float32_weights(torch_model):
    initial_weights, name = torch_model.get_weights(), torch_model.layout.parameters[0]
    exact, autocast = (
        fit(torch_model, initial_weights, SAMPLES, TrainSettings(precision=p), 1)[name] for p in ("float32", "bfloat16")
    )
    assert autocast.dtype == np.float32
    assert 0 < np.linalg.norm(autocast - exact) < 0.1 * np.linalg.norm(exact - initial_weights[name])


def test_the_format_check_ignores_accuracy_and_rejects_a_non_finite_update(torch_model):
    job, initial_weights, layout = (
        make_job(federation__min_accuracy=0.99),
        torch_model.get_weights(),
        torch_model.layout,
    )
    update = TrainingClient(job, torch_model, None).train_round(1, 0, initial_weights, SAMPLES, None)
    assert check_format(job, layout, initial_weights, update) is None
    assert "below 99.0%" in validate_update(job, torch_model, initial_weights, update, SAMPLES)

    non_finite = make_update(layout, initial_weights, initial_weights | {"1.bias": np.full(24, np.nan, np.float32)}, 1)
    reason = check_format(job, layout, initial_weights, non_finite)
    assert reason and reason == validate_update(job, torch_model, initial_weights, non_finite, SAMPLES)
