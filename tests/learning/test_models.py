import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from torchvision.models import resnet18

import fedloom
from fedloom import UserError
from fedloom.data.samples import SampleSchema
from fedloom.experiments.setup import set_up_experiment
from fedloom.job.data import LossSettings
from fedloom.tensors import weights
from fedloom.training.losses import create_loss_function
from fedloom.training.torch_model import TorchModel
from tests.learning import zoo
from tests.learning.factories import make_tiny_job, simulate_tiny_job

ZOO = "tests.learning.zoo:"
CPU = torch.device("cpu")
MODULE_VARIANTS = (
    "view_after_convolution batch_norm dropout lazy unused frozen tied sparse_gradients float16 bfloat16 float64 "
    "infinite_buffer unsaved_buffer tuple_output dict_output recurrent"
)


def read_trained_weights(output_directory):
    return weights.from_bytes((output_directory / "model.safetensors").read_bytes())


@pytest.mark.parametrize("variant", MODULE_VARIANTS.split())
def test_any_module_trains_to_the_same_bits_with_any_number_of_workers(variant, tmp_path):
    """Each client has 33 samples, so batches of 16 leave a last batch of one sample."""
    job = make_tiny_job(model__name=ZOO + "build_" + variant)
    single_worker_result = fedloom.simulate(job, tmp_path / "1", workers=1)
    assert fedloom.simulate(job, tmp_path / "2", workers=2).model_sha256 == single_worker_result.model_sha256
    assert [round_result.accepted for round_result in single_worker_result.rounds] == [["0", "1", "2"]] * 2
    initial_weights, final_weights = set_up_experiment(job).initial_weights, read_trained_weights(tmp_path / "1")
    assert {name: (tensor.shape, tensor.dtype) for name, tensor in final_weights.items()} == {
        name: (tensor.shape, tensor.dtype) for name, tensor in initial_weights.items()
    }
    assert any((final_weights[name] != initial_weights[name]).any() for name in single_worker_result.layers)


def test_batch_norm_keeps_its_counter_and_averages_its_statistics(tmp_path):
    simulate_tiny_job(tmp_path, model__name=ZOO + "build_batch_norm")
    model = read_trained_weights(tmp_path)
    assert model["2.num_batches_tracked"] == 4
    assert ((model["2.running_var"] > 0) & (model["2.running_var"] < 1)).all()


def test_tied_weights_stay_one_layer(tmp_path):
    assert "3.weight" not in simulate_tiny_job(tmp_path, model__name=ZOO + "build_tied").layers
    assert (read_trained_weights(tmp_path)["1.weight"] == read_trained_weights(tmp_path)["3.weight"]).all()


def test_a_checkpoint_may_hold_a_tied_tensor_once_and_in_half_precision(tmp_path):
    save_model(module := zoo.build_tied().half(), path := str(tmp_path / "start.safetensors"))
    initial_weights = set_up_experiment(
        make_tiny_job(model__name=ZOO + "build_tied", model__start=path)
    ).initial_weights
    assert initial_weights["3.weight"].dtype == np.float32
    assert (initial_weights["1.weight"] == initial_weights["3.weight"]).all()
    assert (initial_weights["3.weight"] == module[1].weight.detach().numpy()).all()
    with pytest.raises(UserError, match=r"model\.start: .* tensor fc1\.weight is missing"):
        set_up_experiment(make_tiny_job(model__start=path))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (ZOO + "build_too_few_outputs", "one output for each class"),
        (ZOO + "build_all_frozen", "no trainable weights"),
        (ZOO + "build_scalar_output", r"cannot take samples shaped \[1, 8, 8\]"),
        (ZOO + "load_linear_dataset", "returned tuple"),
        (ZOO + "MeanMetric", "one number for each sample"),
        (ZOO + "absent", "has no attribute 'absent'"),
        ("nowhere:build", "there is no module nowhere"),
        ("lstm", "predicts words"),
        ("lenet", "needs larger images"),
    ],
)
def test_an_incompatible_model_is_reported_with_its_cause(name, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        simulate_tiny_job(tmp_path, model__name=name)


def test_the_custom_step_and_metrics_of_a_module_are_used(tmp_path):
    last_round = simulate_tiny_job(tmp_path, model__name=ZOO + "CustomHooks", train__learning_rate=0.5).rounds[-1]
    assert last_round.metrics == {
        "sevens": 1,
        "mean label": pytest.approx(set_up_experiment(make_tiny_job()).test.labels.mean()),
    }


def test_the_resnets_are_the_published_ones():
    resnet = TorchModel("resnet18", SampleSchema(shape=(3, 64, 64), dtype="uint8", class_count=200), CPU, 1)
    (reference := resnet18(num_classes=200).eval()).load_state_dict(resnet.module.state_dict())
    pixels = torch.rand(2, 3, 64, 64)
    assert torch.allclose(resnet.compute_scores(pixels), reference(pixels), atol=1e-5)
    light_resnet = TorchModel("resnet18-light", SampleSchema(shape=(3, 32, 32), dtype="uint8", class_count=10), CPU, 1)
    assert sum(parameter.numel() for parameter in light_resnet.module.parameters()) == 2_797_610


@pytest.mark.parametrize("loss_settings", [{}, {"loss": "focal"}, {"class_weights": (1.0, 5.0, 0.5)}])
def test_a_loss_is_equal_for_class_indices_and_one_hot_probabilities(loss_settings):
    loss = create_loss_function(
        LossSettings(**loss_settings), SampleSchema(shape=(1,), dtype="uint8", class_count=3), CPU
    )
    scores, labels = torch.tensor([[2.0, 0, 1], [0, 1, 3]]), torch.tensor([0, 1])
    probabilities = scores.softmax(dim=1)[[0, 1], labels]
    factors = (1 - probabilities) ** 2 if "loss" in loss_settings else torch.tensor([1, 5]) if loss_settings else 1
    assert loss(scores, labels) == pytest.approx((-factors * probabilities.log()).mean().item())
    assert loss(scores, torch.eye(3)[labels]) == pytest.approx(loss(scores, labels).item())


@pytest.mark.parametrize("loss", ["mse", "mae", "huber"])
def test_a_custom_dataset_can_have_regression_targets(loss, tmp_path):
    changes = {
        "data__dataset": ZOO + "load_linear_dataset",
        "model__name": ZOO + "build_scalar_output",
        "train__learning_rate": 0.1,
    }
    last_round = simulate_tiny_job(tmp_path, **changes, model__loss=loss, train__epochs=40).rounds[-1]
    assert last_round.accuracy is None and last_round.metrics["r2"] > 0.75


def test_fractional_labels_are_rejected_for_classification(tmp_path):
    with pytest.raises(UserError, match=r'set model\.loss to "mse"'):
        simulate_tiny_job(tmp_path, data__dataset=ZOO + "load_linear_dataset")
