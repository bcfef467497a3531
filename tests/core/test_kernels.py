"""Our CPU kernels against torch's own functions."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedloom.data.samples import Samples, SampleSchema
from fedloom.job import TrainSettings
from fedloom.training import devices
from fedloom.training.kernels import KernelMode, matrix_products
from fedloom.training.kernels.perceptron import Perceptron
from fedloom.training.loop import fit
from fedloom.training.torch_model import TorchModel

pytestmark = pytest.mark.skipif(not matrix_products.AVAILABLE, reason="the kernels need an x86 processor")


@pytest.fixture(autouse=True)
def fixed_seed():
    with torch.random.fork_rng([]), devices.limit_threads(1):
        torch.manual_seed(0)
        yield


def assert_close(actual_tensors, expected_tensors):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert actual.shape == expected.shape and (actual - expected).norm() <= 3e-5 * expected.norm()


def describe_graph(node):
    return [type(node), *(describe_graph(child) for child, _ in node.next_functions if child)]


def compare_with_torch(layer, inputs):
    """Assert that outputs and gradients match torch's, and return whether a kernel was used."""
    with KernelMode():
        actual = layer(inputs.requires_grad_())
    expected = layer(inputs)
    uses_kernel = describe_graph(actual.grad_fn) != describe_graph(expected.grad_fn)
    output_gradient, leaves = torch.randn_like(expected), [inputs, *layer.parameters()]
    assert_close(
        *([output, *torch.autograd.grad(output.mul_(1), leaves, output_gradient)] for output in (actual, expected))
    )
    return uses_kernel


def build_perceptron(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.ReLU(), nn.Linear(*pair))]
    return nn.Sequential(nn.Flatten(), *layers[1:])


@pytest.mark.parametrize(
    ("shape", "output_count", "bias", "uses_kernel"),
    [
        ((64, 300), 70, True, True),
        ((5, 41, 30), 900, True, True),
        ((1100,), 1000, False, True),
        ((4, 30), 7, True, False),
    ],
)
def test_a_linear_layer_matches_torch(shape, output_count, bias, uses_kernel):
    assert compare_with_torch(nn.Linear(shape[-1], output_count, bias), torch.randn(shape)) == uses_kernel


@pytest.mark.parametrize(
    ("shape", "options", "uses_kernel"),
    [
        ((64, 128, 4, 4), {"bias": False}, True),
        ((11, 130, 8, 12), {}, True),
        ((3, 128, 56, 56), {}, True),
        ((16, 128, 8, 9), {}, False),
        ((16, 128, 8, 8), {"stride": 2}, False),
        ((16, 256, 8, 8), {"groups": 2}, False),
        ((16, 128, 8, 8), {"padding_mode": "reflect"}, False),
    ],
    ids=str,
)
def test_a_convolution_matches_torch(shape, options, uses_kernel):
    images = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    assert compare_with_torch(nn.Conv2d(shape[1], 136, 3, padding=1, **options), images) == uses_kernel


@pytest.mark.parametrize("widths", [(600, 5), (600, 200, 130, 5)])
@pytest.mark.parametrize("soft_targets", [False, True])
def test_a_perceptrons_gradients_match_autograd(widths, soft_targets):
    module, inputs = build_perceptron(*widths), torch.randn(50, 20, 30)
    targets = torch.rand(50, 5) if soft_targets else torch.randint(5, (50,))
    expected = torch.autograd.grad(functional.cross_entropy(module(inputs), targets), list(module.parameters()))
    assert_close(Perceptron.from_module(module).compute_gradients(inputs, targets), expected)


@pytest.mark.parametrize(
    "modify_module",
    [
        lambda module: module[1].register_forward_hook(print),
        lambda module: module[1].weight.register_hook(print),
        lambda module: module[1].bias.requires_grad_(False),
        lambda module: setattr(module[3], "weight", module[1].weight),
        lambda module: setattr(module[3], "bias", None),
        lambda module: setattr(module[0], "start_dim", 2),
        lambda module: nn.utils.parametrizations.weight_norm(module[1]),
        lambda module: module.append(nn.ReLU()),
        lambda module: module.double(),
    ],
)
def test_a_modified_perceptron_uses_autograd(modify_module):
    module = build_perceptron(4, 4, 4)
    assert Perceptron.from_module(module)
    modify_module(module)
    assert Perceptron.from_module(module) is None


@pytest.mark.parametrize(("sample_count", "batch_size"), [(40, 20), (15, 7)], ids=["first batch", "last batch"])
def test_a_module_that_needs_second_derivatives_uses_torchs_functions(monkeypatch, sample_count, batch_size):
    """With batches of 7 and then 8 samples, only the last is large enough for a kernel."""
    schema, settings = SampleSchema(shape=(64,), dtype="float32", class_count=10), TrainSettings(batch_size=batch_size)
    torch_model = TorchModel("tests.core.models:GradientPenalty", schema, torch.device("cpu"), seed=0)
    initial_weights = torch_model.get_weights()
    samples = Samples(torch.rand(sample_count, 64).numpy(), np.zeros(sample_count, np.int64))
    trained = fit(torch_model, initial_weights, samples, settings, seed=1)["1.weight"]
    monkeypatch.setattr(matrix_products, "AVAILABLE", False)
    assert (trained == fit(torch_model, initial_weights, samples, settings, seed=1)["1.weight"]).all()
    assert (trained != initial_weights["1.weight"]).any()
