"""The models of the recorded jobs. Stored results name these functions, so paths and weights must not change."""

import torch
from torch import nn


def build_model() -> nn.Module:
    """Return a small classifier with BatchNorm buffers, integer buffers and a tied weight.

    The initial weights come from integer arithmetic, so they do not depend on torch's random number generator.
    """
    model = nn.Sequential(
        nn.Flatten(),
        nn.BatchNorm1d(64, affine=False),
        nn.BatchNorm1d(64, affine=False),
        nn.Linear(64, 12),
        nn.BatchNorm1d(12),
        nn.ReLU(),
        first_tied := nn.Linear(12, 12),
        nn.ReLU(),
        second_tied := nn.Linear(12, 12),
        nn.Linear(12, 10),
    )
    second_tied.weight = first_tied.weight
    parameters = (p for module in model if isinstance(module, nn.Linear) for p in module.parameters())
    with torch.no_grad():
        for offset, parameter in enumerate(parameters):
            indices = torch.arange(parameter.numel()) + 37 * offset
            parameter.copy_(((indices * indices * 7 + indices * 13) % 257 - 128).view_as(parameter) / 512)
    return model


def build_linear_model() -> nn.Module:
    """Return a linear classifier with zero weights. DP-SGD does not support BatchNorm."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model
