"""A linear model, an MLP and three small convolutional networks."""

import math
from collections import OrderedDict

from torch import Tensor, nn

from fedloom.common.errors import UserError
from fedloom.data.samples import SampleSchema


def build_linear(schema: SampleSchema) -> nn.Module:
    """Build a logistic or linear regression model."""
    return _build_sequential(flatten=nn.Flatten(), fc=nn.Linear(math.prod(schema.shape), schema.class_count))


def build_mlp(schema: SampleSchema) -> nn.Module:
    """Build a multilayer perceptron with two hidden layers of 200 units."""
    return _build_sequential(
        flatten=nn.Flatten(),
        fc1=nn.Linear(math.prod(schema.shape), 200),
        relu1=nn.ReLU(inplace=True),
        fc2=nn.Linear(200, 200),
        relu2=nn.ReLU(inplace=True),
        fc3=nn.Linear(200, schema.class_count),
    )


def build_cnn(schema: SampleSchema) -> nn.Module:
    """Build two 3×3 convolutions and a linear layer, for Fashion-MNIST."""
    layers, feature_count = _build_convolutions(schema, (32, 64), kernel_size=3, padding=1)
    return _build_sequential(**layers, fc=nn.Linear(feature_count, schema.class_count))


def build_cnn3(schema: SampleSchema) -> nn.Module:
    """Build three 3×3 convolutions and a linear layer, for CIFAR-10."""
    layers, feature_count = _build_convolutions(schema, (32, 64, 64), kernel_size=3, padding=1)
    return _build_sequential(normalise=_Normalise(), **layers, fc=nn.Linear(feature_count, schema.class_count))


def build_lenet(schema: SampleSchema) -> nn.Module:
    """Build two 5×5 convolutions and two linear layers, the FLD paper's model for MNIST."""
    layers, feature_count = _build_convolutions(schema, (20, 50), kernel_size=5, padding=0)
    return _build_sequential(
        **layers, fc1=nn.Linear(feature_count, 500), relu=nn.ReLU(inplace=True), fc2=nn.Linear(500, schema.class_count)
    )


class _Normalise(nn.Module):
    """Normalises natural images to about zero mean and unit standard deviation."""

    def forward(self, images: Tensor) -> Tensor:
        return (images - 0.5) * 4


def _build_convolutions(
    schema: SampleSchema, widths: tuple[int, ...], kernel_size: int, padding: int
) -> tuple[dict[str, nn.Module], int]:
    """Return the layers by name, and their output's feature count. Pooling before ReLU is equivalent and cheaper."""
    channels, *sides = schema.shape or (0,)
    layers: dict[str, nn.Module] = {}
    for layer_number, width in enumerate(widths, 1):
        layers[f"conv{layer_number}"] = nn.Conv2d(channels, width, kernel_size, padding=padding)
        layers[f"pool{layer_number}"] = nn.MaxPool2d(2)
        layers[f"relu{layer_number}"] = nn.ReLU()
        channels, sides = width, [(side + 2 * padding - kernel_size + 1) // 2 for side in sides]
    if len(sides) != 2 or min(sides) < 1:
        raise UserError(
            f"model.name: this model needs larger images, shaped [channels, height, width], but the samples are "
            f'{list(schema.shape)}. Choose "mlp", or your own model.'
        )
    return layers | {"flatten": nn.Flatten()}, channels * math.prod(sides)


def _build_sequential(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))
