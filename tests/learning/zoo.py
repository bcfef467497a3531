"""Modules and datasets with features that federated code often mishandles. The modules take the 8×8 digits."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


class _ForwardModule(nn.Module):
    """A linear layer `fc` and the given buffers and submodules, with `forward_function(module, x)` as forward."""

    def __init__(self, forward_function, **components):
        super().__init__()
        self.forward_function, self.fc = forward_function, nn.Linear(64, 10)
        for name, component in components.items():
            register = self.register_buffer if isinstance(component, torch.Tensor) else self.add_module
            register(name, component)

    def forward(self, x):
        return self.forward_function(self, x)


def _build_flat_model(*layers):
    return nn.Sequential(nn.Flatten(), *layers)


def build_view_after_convolution():
    return _ForwardModule(
        lambda module, x: module.fc(module.conv(x).view(len(x), -1)), conv=nn.Conv2d(1, 4, 3, stride=2, padding=1)
    )


def build_batch_norm():
    return _build_flat_model(nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Linear(16, 10))


def build_dropout():
    return _build_flat_model(nn.Dropout(0.3), nn.Linear(64, 10))


def build_lazy():
    return nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(10))


def build_unused():
    return _ForwardModule(lambda module, x: module.fc(x.flatten(1)), unused_layer=nn.Linear(3, 3))


def build_frozen():
    return _build_flat_model(nn.Linear(64, 4096).requires_grad_(False), nn.Linear(4096, 10, bias=False))


def build_tied():
    first, second = nn.Linear(64, 64), nn.Linear(64, 64)
    second.weight = first.weight
    return _build_flat_model(first, nn.ReLU(), second, nn.Linear(64, 10))


def build_sparse_gradients():
    return _ForwardModule(
        lambda module, x: module.fc(module.embedding((x * 15).long()).flatten(1)),
        embedding=nn.Embedding(16, 1, sparse=True),
    )


def build_float16():
    return build_batch_norm().half()


def build_bfloat16():
    return build_batch_norm().bfloat16()


def build_float64():
    return build_batch_norm().double()


def build_infinite_buffer():
    return _ForwardModule(
        lambda module, x: module.fc(x.flatten(1).minimum(module.limit)), limit=torch.full((64,), torch.inf)
    )


def build_unsaved_buffer():
    def compute_output(module, x):
        module.calls += module.training
        return module.fc(x.flatten(1)) / module.calls.sqrt()

    module = _ForwardModule(compute_output)
    module.register_buffer("calls", torch.ones(()), persistent=False)
    return module


def build_tuple_output():
    return _ForwardModule(lambda module, x: (module.fc(x.flatten(1)), x))


def build_dict_output():
    return _ForwardModule(lambda module, x: {"hidden": x, "logits": module.fc(x.flatten(1))})


def build_recurrent():
    return _ForwardModule(
        lambda module, x: module.fc(module.rnn(x[:, 0])[0].flatten(1)), rnn=nn.LSTM(8, 8, batch_first=True)
    )


def build_too_few_outputs():
    return _build_flat_model(nn.Linear(64, 3))


def build_all_frozen():
    return build_dropout().requires_grad_(False)


class CustomHooks(nn.Linear):
    """Learns to predict 7 for every label, which happens only if its `fedloom_step` is used."""

    def __init__(self):
        super().__init__(64, 10)

    def forward(self, x):
        return super().forward(x.flatten(1))

    def fedloom_step(self, inputs, targets):
        return nn.functional.cross_entropy(self(inputs), torch.full_like(targets, 7))

    def fedloom_metrics(self, inputs, labels):
        return {"sevens": self(inputs).argmax(dim=1) == 7, "mean label": labels}


class MeanMetric(CustomHooks):
    """Returns one metric value per batch, which is invalid: there must be one per sample."""

    def fedloom_metrics(self, inputs, labels):
        return {"mean": inputs.mean()}


def load_linear_dataset():
    inputs = torch.rand(300, 2, generator=torch.Generator().manual_seed(0))
    labels = 3 * inputs[:, 0] - inputs[:, 1]
    return TensorDataset(inputs[:200], labels[:200]), TensorDataset(inputs[200:], labels[200:])


def build_scalar_output():
    return nn.Sequential(nn.Linear(2, 1), nn.Flatten(0))


def build_frozen_regression():
    return nn.Sequential(nn.Linear(4, 8192).requires_grad_(False), nn.Linear(8192, 1))
