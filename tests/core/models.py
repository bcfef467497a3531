"""Custom models for the training tests."""

import torch
from torch import nn

BATCH_NORM_MODEL = "tests.core.models:build_batch_norm_mlp"


def build_batch_norm_mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 10))


def build_float64_mlp():
    return build_batch_norm_mlp().double()


class ScriptedModule(nn.Module):
    """A 3×4×4 image model with dropout and buffers, which passes its features and batch index to `check_features`."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.3))
        self.fc, self.check_features, self.call_count = nn.Linear(16, 2), lambda *_: None, 0
        self.register_buffer("batch_index", torch.tensor(-1), persistent=False)  # TorchModel runs one shape check

    def forward(self, inputs):
        self.call_count += 1
        features = self.features(inputs)
        self.check_features(features, int(self.batch_index))
        self.batch_index += 1
        return self.fc(features.flatten(1))


class GradientPenalty(nn.Sequential):
    """Needs the second derivative of a layer that is large enough for our linear kernel from 8 samples on."""

    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(64, 2048), nn.Tanh(), nn.Linear(2048, 10))

    def fedloom_step(self, inputs, targets):
        (input_gradient,) = torch.autograd.grad(self(inputs.requires_grad_()).sum(), inputs, create_graph=True)
        return input_gradient.square().mean()
