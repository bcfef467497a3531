"""Under a privacy budget, no sample moves an update by more than the clip, whatever the model."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import fedloom
from fedloom.common.errors import UserError
from fedloom.data.samples import SampleSchema
from fedloom.training.dp.sample_gradients import GradientClipper
from fedloom.training.torch_model import TorchModel
from tests.privacy import models

pytest.importorskip("opacus")
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm")

DIGITS_SCHEMA = SampleSchema.model_validate({"shape": (1, 8, 8), "dtype": "float32", "classes": 10})


def simulate_model(name, output_directory, **model_settings):
    job = models.make_job_settings(clients=1, rounds=1, privacy={"budget": {"epsilon": 50}}, defence={"name": "none"})
    job["model"] = {"name": f"{models.__name__}:{name}", **model_settings}
    return fedloom.simulate(job, output_directory, workers=1)


def build_model(name):
    return TorchModel(f"{models.__name__}:{name}", DIGITS_SCHEMA, torch.device("cpu"), seed=0).copy_for_training()


def generate_batch(sample_count):
    generator = torch.Generator().manual_seed(0)
    return torch.rand(sample_count, 1, 8, 8, generator=generator), torch.zeros(sample_count, dtype=torch.long)


def sum_gradients(torch_model, inputs, targets, clip=1.0):
    sums = GradientClipper(torch_model, clip).sum_clipped_gradients(inputs, targets)
    return torch.cat([tensor.flatten() for tensor in sums])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("BatchCentred", "mixes the samples"),
        ("BatchCentredWithDropout", "mixes the samples"),
        ("ScaledByBatchMaximum", "mixes the samples"),
        ("Mixup", "mixes the samples"),
        ("GatedMixing", "mixes the samples"),
        ("build_recurrent_over_the_batch", "mixes the samples"),
        ("RunningMeanBuffer", "running_mean learns from the samples"),
        ("RenormalisedEmbedding", "embedding.weight learns from the samples"),
        ("PreviousBatchAttribute", "depends on earlier batches"),
    ],
)
def test_a_model_that_mixes_samples_is_refused_before_anything_is_written(tmp_path, name, cause):
    with pytest.raises(UserError, match=cause):
        simulate_model(name, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_starting_model_of_zeros_does_not_hide_the_mixing(tmp_path):
    weights = build_model("BatchCentred").get_weights()
    save_file({name: np.zeros_like(array) for name, array in weights.items()}, tmp_path / "zeros.safetensors")
    with pytest.raises(UserError, match="mixes the samples"):
        simulate_model("BatchCentred", tmp_path / "out", start=str(tmp_path / "zeros.safetensors"))


@pytest.mark.parametrize(
    "name",
    [
        "UnusedLayer",
        "ConstantBuffer",
        "SparseEmbedding",
        "HalfPrecision",
        "Branching",
        "Squeezing",
        "Recurrent",
        "build_opacus_recurrent",
        "build_attention",
        "build_dropout",
        "build_weight_norm",
        "build_spectral_norm",
        "build_tied",
    ],
)
def test_a_model_that_keeps_samples_apart_trains(tmp_path, caplog, name):
    assert simulate_model(name, tmp_path).rounds[0].accepted == ["0"]
    assert "failed on a sample" not in caplog.text


@pytest.mark.parametrize("name", ["BatchCentred", "GatedMixing", "Mixup", "Branching", "build_small"])
@pytest.mark.parametrize("outlier", [50.0, 1e6, 1e38, float("nan")])
def test_one_sample_moves_the_sum_by_at_most_the_clip_even_without_the_probe(name, outlier):
    torch_model, (inputs, targets) = build_model(name), generate_batch(33)
    inputs[-1] = outlier

    change = sum_gradients(torch_model, inputs, targets) - sum_gradients(torch_model, inputs[:-1], targets[:-1])

    assert change.norm() <= 1.001


@pytest.mark.parametrize(
    "name", ["build_tied", "build_weight_norm", "build_opacus_recurrent", "Recurrent", "Branching", "Squeezing"]
)
def test_the_unclipped_sum_is_the_gradient_of_the_summed_loss(name):
    torch_model, (inputs, targets) = build_model(name), generate_batch(5)
    parameters = GradientClipper(torch_model, 1.0).parameters
    gradients = torch.autograd.grad(torch_model.compute_loss(inputs, targets) * len(inputs), parameters)

    torch.testing.assert_close(
        sum_gradients(torch_model, inputs, targets, clip=1e6), torch.cat([tensor.flatten() for tensor in gradients])
    )
