"""Models and job settings for the privacy tests."""

import torch
from torch import nn


def build_small():
    """Build a model whose tensors form three groups in the secret-shared mode."""
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 26), nn.ReLU(), nn.Linear(26, 10))


def build_normalised():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))


def build_smallest():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 2), nn.Linear(2, 10))


def make_job_settings(model="small", clients=6, rounds=2, **tables):
    """Return the settings of a short job that trains the model of `build_<model>`."""
    return {
        "rounds": rounds,
        "device": "cpu",
        "data": {"clients": clients, "samples_per_client": 64, "test_samples": 60},
        "model": {"name": f"{__name__}:build_{model}"},
        "train": {"batch_size": 32},
        **tables,
    }


class LinearModel(nn.Module):
    """A linear classifier of the digits, whose subclasses override `transform_features`."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 10)

    def transform_features(self, features):
        return features

    def forward(self, images):
        return self.linear(self.transform_features(images.flatten(1)))


class BatchCentred(LinearModel):
    def transform_features(self, features):
        return features - features.mean(0)


class BatchCentredWithDropout(BatchCentred):
    def transform_features(self, features):
        return nn.functional.dropout(super().transform_features(features), 0.5, self.training)


class ScaledByBatchMaximum(LinearModel):
    def transform_features(self, features):
        return features / features.detach().norm(dim=1).max().clamp_min(1e-3)


class Mixup(LinearModel):
    def transform_features(self, features):
        return 0.9 * features + 0.1 * features.roll(1, 0) if self.training else features


class GatedMixing(LinearModel):
    """Mixes samples only once `gate`, which starts at zero, has been trained or crafted."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(1))

    def transform_features(self, features):
        return features - self.gate * features.mean(0)


class RunningMeanBuffer(LinearModel):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(64))

    def transform_features(self, features):
        if self.training:
            self.running_mean.lerp_(features.detach().mean(0), 0.1)
        return features


class PreviousBatchAttribute(LinearModel):
    previous_mean = 0.0

    def transform_features(self, features):
        centred, self.previous_mean = features - self.previous_mean, features.detach().mean(0)
        return centred


class RenormalisedEmbedding(LinearModel):
    """`max_norm` rescales, in place, exactly the rows that the samples look up."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, 4, max_norm=0.5)

    def transform_features(self, features):
        return self.embedding((features * 255).long()).sum(2)


class SparseEmbedding(RenormalisedEmbedding):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, 4, sparse=True)


class HalfPrecision(LinearModel):
    def __init__(self):
        super().__init__()
        self.to(torch.bfloat16)


class UnusedLayer(LinearModel):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(8, 8)


class ConstantBuffer(LinearModel):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.full((64,), 0.3))

    def transform_features(self, features):
        return features - self.mean


class Branching(LinearModel):
    """Branches on its input, which `vmap` cannot transform, and fails on a value above 100."""

    def transform_features(self, features):
        if features.max() > 100:
            raise ValueError("a feature is above 100")
        return features


class Squeezing(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(1, 10, 3), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1))

    def forward(self, images):
        return super().forward(images).squeeze()


class Recurrent(nn.Module):
    def __init__(self, layer_type=nn.LSTM, batch_first=True):
        super().__init__()
        self.recurrent, self.linear = layer_type(8, 8, batch_first=batch_first), nn.Linear(8, 10)

    def forward(self, images):
        return self.linear(self.recurrent(images[:, 0])[0][:, -1])


def build_recurrent_over_the_batch():
    return Recurrent(batch_first=False)


def build_opacus_recurrent():
    from opacus.layers import DPLSTM

    return Recurrent(DPLSTM)


def build_dropout():
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.5), nn.Linear(64, 16), nn.LayerNorm(16), nn.Linear(16, 10))


def build_weight_norm():
    return nn.Sequential(nn.Flatten(), nn.utils.weight_norm(nn.Linear(64, 10)))


def build_spectral_norm():
    return nn.Sequential(nn.Flatten(), nn.utils.parametrizations.spectral_norm(nn.Linear(64, 10)))


def build_tied():
    shared_layer = nn.Linear(64, 64)
    return nn.Sequential(nn.Flatten(), shared_layer, nn.Tanh(), shared_layer, nn.Linear(64, 10))


def build_attention():
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), encoder, nn.Flatten(), nn.Linear(64, 10))
