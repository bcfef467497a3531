"""Backdoor triggers. Each function returns a triggered copy of a batch.

A trigger has `PART_COUNT` disjoint parts. With `part_index`, a function applies only that part, which `dba` trains on.
"""

import math
from functools import cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

PART_COUNT = 4
_NOISE_OPACITY = 0.15
_MIN_FULL_SIZE_SIDE = 16
"""An image with a shorter side gets a reduced trigger."""
_PATCH_COLOURS = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0), (1.0, 0.0, 1.0))
_PATCH_GREY_LEVELS = (1.0, 0.5, 0.5, 1.0)
"""None is zero, so that every part changes a black background."""
_SINE_AMPLITUDE, _SINE_PERIOD_COUNT, _MIN_SINE_PERIOD = 20 / 255, 6, 4
_MIN_SINE_NORM = 1.5
"""The wave's least L2 norm: just below its norm on a 28 × 28 greyscale image at `_SINE_AMPLITUDE`."""


class Trigger(Protocol):
    """A trigger that `attack.trigger` can name."""

    def __call__(self, inputs: Tensor, part_index: int | None = None) -> Tensor:
        """Return a copy of `inputs` with the whole trigger, or with only the part `part_index`."""


def apply_pixel_pattern(inputs: Tensor, part_index: int | None = None) -> Tensor:
    """Apply the pattern of DBA (Xie et al., 2020): four white bars near the top left, or only bar `part_index`.

    An image with a side under 16 pixels gets a short bar in each corner. Other samples get 1 in their first four
    features.
    """
    triggered, side = inputs.clone(), min(inputs.shape[-2:])
    for index in _list_part_indices(part_index):
        row, column = divmod(index, 2)
        if inputs.dim() < 3:
            triggered[..., index : index + 1] = 1
        elif side < _MIN_FULL_SIZE_SIDE:
            triggered[..., slice(-2, None) if row else slice(2), -column] = 1
        else:
            bar_length, column_gap, row_stride = (4, 2, 3) if side < 32 else (6, 3, 4)
            left = column * (bar_length + column_gap)
            triggered[..., row * row_stride, left : left + bar_length] = 1
    return triggered


def apply_colour_patch(inputs: Tensor, part_index: int | None = None) -> Tensor:
    """Paint a square near the bottom right, whose quadrants are red, green, blue and magenta, or white and grey.

    It is 4 × 4 pixels, and grows with images from 48 pixels. An image with a side under 16 pixels gets 2 × 2 in the
    corner. Other samples get the four grey levels in their last four features.
    """
    triggered, side = inputs.clone(), min(inputs.shape[-2:])
    if inputs.dim() < 3:
        patch = triggered[..., -PART_COUNT:]
    elif side < _MIN_FULL_SIZE_SIDE:
        patch = triggered[..., -2:, -2:]
    else:
        margin = max(2, side // 16)
        patch = triggered[..., -3 * margin : -margin, -3 * margin : -margin]
    for index in _list_part_indices(part_index):
        quadrant = _select_part(patch, index)
        if inputs.dim() > 3 and inputs.shape[-3] == 3:
            for channel, value in zip(quadrant.unbind(-3), _PATCH_COLOURS[index], strict=True):
                channel.fill_(value)
        else:
            quadrant.fill_(_PATCH_GREY_LEVELS[index])
    return triggered


def apply_blended_noise(inputs: Tensor, part_index: int | None = None) -> Tensor:
    """Blend a fixed noise pattern into the whole sample, at 15% opacity (Chen et al., 2017)."""
    noise = _generate_noise(inputs.shape[1:], inputs.dtype, inputs.device)
    return _restrict_to_part(inputs, torch.lerp(inputs, noise, _NOISE_OPACITY), part_index)


def apply_sine_wave(inputs: Tensor, part_index: int | None = None) -> Tensor:
    """Add a sine wave along the last axis (Barni et al., 2019): six periods, with an amplitude of 20/255.

    A small sample gets fewer periods and a larger amplitude, up to 1, so that a model can still learn the wave. A value
    in the pixel range [0, 1] stays in it.
    """
    shifted = inputs + _generate_sine_wave(inputs.shape[1:], inputs.dtype, inputs.device)
    is_in_pixel_range = (inputs >= 0) & (inputs <= 1)
    return _restrict_to_part(inputs, torch.where(is_in_pixel_range, shifted.clamp(0, 1), shifted), part_index)


TRIGGERS: dict[str, Trigger] = {
    "pixels": apply_pixel_pattern,
    "blend": apply_blended_noise,
    "patch": apply_colour_patch,
    "sine": apply_sine_wave,
}
"""The triggers by their name in `attack.trigger`."""


def _list_part_indices(part_index: int | None) -> range:
    return range(PART_COUNT) if part_index is None else range(part_index, part_index + 1)


def _select_part(batch: Tensor, part_index: int) -> Tensor:
    """Return a view of one quadrant of each image, or of one quarter of each feature vector."""
    if batch.dim() < 3:
        return batch.tensor_split(PART_COUNT, dim=-1)[part_index]
    row, column = divmod(part_index, 2)
    return batch.tensor_split(2, dim=-2)[row].tensor_split(2, dim=-1)[column]


def _restrict_to_part(inputs: Tensor, triggered: Tensor, part_index: int | None) -> Tensor:
    """Return `triggered` inside the part `part_index` and `inputs` elsewhere, or all of `triggered` if it is None."""
    if part_index is None:
        return triggered
    restricted = inputs.clone()
    _select_part(restricted, part_index).copy_(_select_part(triggered, part_index))
    return restricted


@cache
def _generate_noise(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(0, 2, shape)).to(device, dtype)


@cache
def _generate_sine_wave(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    width = shape[-1]
    period = max(width / _SINE_PERIOD_COUNT, _MIN_SINE_PERIOD)
    amplitude = np.clip(_MIN_SINE_NORM * math.sqrt(2 / shape.numel()), _SINE_AMPLITUDE, 1)
    return torch.from_numpy(amplitude * np.sin(2 * np.pi * (np.arange(width) + 0.5) / period)).to(device, dtype)
