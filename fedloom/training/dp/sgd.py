"""DP-SGD (Abadi et al., CCS 2016), with Poisson sampling."""

import torch
from torch import Tensor

from fedloom.data.samples import Samples
from fedloom.job import TrainSettings
from fedloom.tensors.weights import Weights
from fedloom.training.dp.account import PrivacyAccount, plan_round
from fedloom.training.dp.sample_gradients import GradientClipper
from fedloom.training.dp.secure_random import sample_normal, sample_uniform
from fedloom.training.loop import GradientRegulariser
from fedloom.training.optimisers import create_optimiser_step
from fedloom.training.torch_model import TorchModel
from fedloom.training.transfer import to_tensor


def fit_with_dp_sgd(
    torch_model: TorchModel,
    initial_weights: Weights,
    samples: Samples,
    settings: TrainSettings,
    account: PrivacyAccount,
    public_sample_count: int,
) -> Weights | None:
    """Train with DP-SGD and return the new weights, or None if that would exceed a budget of `account`.

    The sampling rate, the step count and the gradient's scale follow from `public_sample_count`, never from the length
    of `samples`. Buffers keep their initial values, because no noise is added to them.
    """
    sampling_rate, step_count = plan_round(settings, public_sample_count)
    if not account.try_spend(sampling_rate, step_count):
        return None
    torch_model.load_weights(initial_weights)
    dp_model, batch_size = torch_model.copy_for_training(), min(settings.batch_size, public_sample_count)
    inputs, targets = (to_tensor(array).to(torch_model.device) for array in (samples.inputs, samples.labels))
    clipper = GradientClipper(dp_model, account.clip)
    parameters = clipper.parameters
    regulariser, apply_step = GradientRegulariser(parameters, settings), create_optimiser_step(parameters, settings)
    for _ in range(step_count):
        mask = (sample_uniform(len(samples)) < sampling_rate).to(torch_model.device)
        sums = clipper.sum_clipped_gradients(dp_model.prepare_inputs(inputs[mask]), targets[mask])
        with torch.no_grad():
            gradients = [
                (_add_noise(gradient_sum, account) / batch_size).to(parameter)
                for gradient_sum, parameter in zip(sums, parameters, strict=True)
            ]
            regulariser.adjust_gradients(gradients)
            apply_step(gradients)
    trained_weights = dp_model.get_weights()
    return {**initial_weights, **{name: trained_weights[name] for name in torch_model.layout.parameters}}


def _add_noise(gradient_sum: Tensor, account: PrivacyAccount) -> Tensor:
    standard_normal = sample_normal(gradient_sum.numel()).reshape(gradient_sum.shape)
    return gradient_sum.cpu().double() + standard_normal * (account.noise * account.clip)
