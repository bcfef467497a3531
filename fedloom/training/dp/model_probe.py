"""Refusing a model that DP-SGD cannot train, above all one in which a sample influences another's loss.

The probe runs on synthetic samples, with the locally built weights and with random ones. So its outcome depends
neither on the node's data nor on the job's starting model.
"""

from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from fedloom.common import plugins
from fedloom.common.errors import UserError
from fedloom.training import devices
from fedloom.training.dp.sample_gradients import GradientClipper
from fedloom.training.torch_model import TorchModel
from fedloom.training.transfer import to_tensor

_BATCH_SIZE = 4
_RELATIVE_TOLERANCE = 1e-4
"""Allows for kernels that are not deterministic. Batches of one shape otherwise give identical bits."""

_accepted_models: WeakSet[TorchModel] = WeakSet()
"""The nodes of one process share a model, which is probed once."""


def require_private_model(torch_model: TorchModel) -> None:
    """Raise `UserError` unless `torch_model` can be trained with DP-SGD. It must hold its locally built weights."""
    if torch_model in _accepted_models:
        return
    source = torch_model.source
    if hasattr(torch_model.module, "fedloom_step"):
        raise UserError(f"A privacy budget needs per-sample losses. Remove fedloom_step from {source}.")
    try:
        problem = _find_problem(torch_model.copy_for_training()) or _find_problem(_randomise_weights(torch_model))
    except Exception as error:
        problem = f"it fails on synthetic samples: {plugins.describe_exception(error)}. Fix the model"
    if problem:
        raise UserError(f"The model {source} cannot be trained with a privacy budget: {problem}.")
    _accepted_models.add(torch_model)


def _find_problem(torch_model: TorchModel) -> str | None:
    """Return the cause and remedy of the first problem with `torch_model`, which is a copy that may be changed."""
    for name, submodule in torch_model.module.named_modules():
        if isinstance(submodule, _BatchNorm) and submodule.training:
            return f"its layer {name} is a BatchNorm, which mixes the samples of a batch. Use GroupNorm"
        if isinstance(submodule, _DropoutNd):  # A mask's shape, and so all later masks, may depend on other samples.
            submodule.eval()
    inputs, other_inputs = _generate_inputs(torch_model).split(_BATCH_SIZE)

    used_model, other_model = torch_model.copy_for_training(), torch_model.copy_for_training()
    scores, _ = _compute_scores(used_model, inputs), _compute_scores(other_model, other_inputs)
    other_state = _get_state(other_model.module)
    for name, tensor in _get_state(used_model.module).items():
        if name not in other_state or not _are_close(tensor, other_state[name]):
            return f"its tensor {name} learns from the samples outside the gradient. Make it a constant"
    if not _are_close(_compute_scores(used_model, inputs), _compute_scores(other_model, inputs)):
        return "its output depends on earlier batches. Keep no state between calls, and use torch's random generator"

    for replaced_row in range(_BATCH_SIZE):
        changed_inputs, is_kept = inputs.clone(), torch.arange(_BATCH_SIZE) != replaced_row
        changed_inputs[replaced_row] = other_inputs[replaced_row]
        if not _are_close(_compute_scores(torch_model.copy_for_training(), changed_inputs)[is_kept], scores[is_kept]):
            return (
                "it mixes the samples of a batch, so one sample's output depends on the others. "
                "Normalise each sample by itself (LayerNorm, GroupNorm) or by constants, and set batch_first = True"
            )

    target = inputs[0] if torch_model.schema.vocabulary_size else torch.zeros((), device=inputs.device)
    with devices.seed_generators(0, torch_model.device):
        GradientClipper(torch_model, 1.0).compute_sample_gradient(
            inputs[0], target if torch_model.schema.is_regression else target.long()
        )
    return None


def _randomise_weights(torch_model: TorchModel) -> TorchModel:
    """Return a copy with noise added to its trainable weights, so that no layer is hidden by a weight of zero."""
    model_copy, generator = torch_model.copy_for_training(), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model_copy.module.parameters():
            if parameter.requires_grad and parameter.numel():
                fan_in = parameter[0].numel() if parameter.dim() > 1 else 1
                parameter.add_(torch.randn(parameter.shape, generator=generator).to(parameter), alpha=0.5 / fan_in**0.5)
    return model_copy


def _generate_inputs(torch_model: TorchModel) -> Tensor:
    """Return two prepared batches of random samples, concatenated."""
    schema, rng = torch_model.schema, np.random.default_rng(0)
    shape, dtype = (2 * _BATCH_SIZE, *schema.shape), np.dtype(schema.dtype)
    value_count = 256 if dtype == np.uint8 else schema.vocabulary_size or 2
    inputs = rng.random(shape) if dtype.kind == "f" else rng.integers(value_count, size=shape)
    return torch_model.prepare_inputs(to_tensor(inputs.astype(dtype)).to(torch_model.device))


def _compute_scores(torch_model: TorchModel, inputs: Tensor) -> Tensor:
    """Run a forward pass with a fixed seed, so that every call draws the same dropout masks."""
    with devices.seed_generators(0, torch_model.device), torch.enable_grad():
        return torch_model.compute_scores(inputs.clone()).detach()


def _get_state(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in (*module.named_parameters(), *module.named_buffers())}


def _are_close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    if not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    tolerance = _RELATIVE_TOLERANCE * first.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True)
