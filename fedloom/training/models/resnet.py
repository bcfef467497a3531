"""ResNet-18, for small colour images."""

from torch import Tensor, nn

from fedloom.common.errors import UserError
from fedloom.data.samples import SampleSchema


def build_light_resnet18(schema: SampleSchema) -> nn.Module:
    """Build the DBA paper's CIFAR-10 model: half the standard width, and a stem that does not downsample."""
    return _ResNet(schema, width=32, downsample_stem=False)


def build_resnet18(schema: SampleSchema) -> nn.Module:
    """Build the standard model, with torchvision's tensor names. Its stem downsamples only images over 32 pixels."""
    return _ResNet(schema, width=64, downsample_stem=max(schema.shape, default=0) > 32)


class _ResNet(nn.Module):
    def __init__(self, schema: SampleSchema, width: int, downsample_stem: bool) -> None:
        super().__init__()
        if len(schema.shape) != 3:
            raise UserError(
                f"model.name: a ResNet needs images, shaped [channels, height, width], but the samples are "
                f'{list(schema.shape)}. Choose "mlp", or your own model.'
            )
        self.conv1 = _build_convolution(schema.shape[0], width, *((7, 2) if downsample_stem else (3, 1)))
        self.bn1 = nn.BatchNorm2d(width)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1) if downsample_stem else nn.Identity()
        self.layer1 = _build_stage(width, width)
        self.layer2 = _build_stage(width, 2 * width)
        self.layer3 = _build_stage(2 * width, 4 * width)
        self.layer4 = _build_stage(4 * width, 8 * width)
        self.fc = nn.Linear(8 * width, schema.class_count)

    def forward(self, images: Tensor) -> Tensor:
        features = self.maxpool(self.bn1(self.conv1(images)).relu_())
        features = self.layer4(self.layer3(self.layer2(self.layer1(features))))
        scores: Tensor = self.fc(features.mean(dim=(2, 3)))
        return scores


class _BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1, self.bn1 = _build_convolution(in_channels, out_channels, 3, stride), nn.BatchNorm2d(out_channels)
        self.conv2, self.bn2 = _build_convolution(out_channels, out_channels, 3, 1), nn.BatchNorm2d(out_channels)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(_build_convolution(in_channels, out_channels, 1, stride))
            self.downsample.append(nn.BatchNorm2d(out_channels))

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu_()))
        return residual.add_(self.downsample(features)).relu_()


def _build_stage(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(_BasicBlock(in_channels, out_channels), _BasicBlock(out_channels, out_channels))


def _build_convolution(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Module:
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)
