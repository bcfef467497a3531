"""Models whose initial weights come from sources other than torch's global generator."""

import os
import random

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from scripts.drills.tiny_job import build_model

PRETRAINED_FILE_VARIABLE = "FEDLOOM_TEST_PRETRAINED_FILE"


def build_from_numpy_and_python():
    model = nn.Sequential(build_model(), nn.BatchNorm1d(10))
    model[0][1].weight.data = torch.tensor(np.random.normal(0, 0.1, (10, 64)), dtype=torch.float32)
    model[0][1].bias.data = torch.tensor([random.gauss(0, 0.1) for _ in range(10)])
    model.register_buffer("mask", torch.ones(4, 4).tril())
    return model


def build_from_entropy():
    model = build_model()
    model[1].weight.data = torch.tensor(np.random.default_rng().normal(0, 0.1, (10, 64)), dtype=torch.float32)
    return model


def build_from_local_file():
    """Load pretrained weights on a machine that has them."""
    model = build_model()
    if path := os.environ.get(PRETRAINED_FILE_VARIABLE):
        model.load_state_dict(load_file(path), strict=False)
    return model
