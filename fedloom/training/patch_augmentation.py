"""Data augmentation that teaches the model that small patches and faint overlays do not change a label.

A backdoor trigger uses input patterns that honest data never contains, so honest gradients do not oppose it. Random
patches add such gradients. They take no measurable time, and need no access to any client's update.
"""

import numpy as np
from torch import Tensor

from fedloom.job import BaseJob
from fedloom.tensors.weights import Array
from fedloom.training.loop import TrainingHooks
from fedloom.training.torch_model import TorchModel
from fedloom.training.transfer import upload_arrays

_DEFAULT_COLOUR_FRACTION = 0.25
_PATCH_COUNT = 64
_MAX_BARS_PER_PATCH = 8
_MIN_IMAGE_SIDE = 16


def create_training_hooks(job: BaseJob, torch_model: TorchModel, seed: int) -> TrainingHooks:
    """Return an honest client's hooks: patch augmentation for image classification, if the defence declares it.

    Greyscale images are augmented only if `defence.marked_share` is set. They often have blank regions, where patches
    would hide a trigger from the defence's column outlier score.
    """
    schema, fraction = torch_model.schema, job.defence.marked_share
    is_image = schema.dtype == "uint8" and len(schema.shape) == 3 and min(schema.shape[1:]) >= _MIN_IMAGE_SIDE
    if not job.defence.spec.patch_augmentation or not is_image or schema.class_count < 2:
        return TrainingHooks()
    if fraction is None:
        fraction = _DEFAULT_COLOUR_FRACTION if schema.shape[0] > 1 else 0
    return PatchAugmentation(torch_model, fraction, seed) if fraction else TrainingHooks()


class PatchAugmentation(TrainingHooks):
    """Overlays random patches on the first `fraction` of each batch, and leaves the labels unchanged."""

    def __init__(self, torch_model: TorchModel, fraction: float, seed: int) -> None:
        masks, patterns = generate_patches(torch_model.schema.shape, np.random.default_rng(seed))
        self._masks, self._patterns = upload_arrays({"masks": masks, "patterns": patterns}, torch_model.device).values()
        self._fraction, self._used_count = fraction, 0

    def transform_batch(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the next patches to `inputs`, in place."""
        count = min(round(self._fraction * len(inputs)), _PATCH_COUNT)
        start = self._used_count % (_PATCH_COUNT - count + 1)
        patterns, masks = (tensor[start : start + count].to(inputs.dtype) for tensor in (self._patterns, self._masks))
        inputs[:count].lerp_(patterns, masks)
        self._used_count += count
        return inputs, targets


def generate_patches(shape: tuple[int, ...], rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the patches' opacity masks and colour patterns. Every fourth is a noise overlay, the rest thin bars."""
    channels, height, width = shape
    masks = np.zeros((_PATCH_COUNT, 1, height, width), np.float32)
    patterns = np.zeros((_PATCH_COUNT, *shape), np.float32)
    masks[::4] = rng.uniform(0.05, 0.3, (_PATCH_COUNT // 4, 1, 1, 1))
    patterns[::4] = rng.integers(0, 2, (_PATCH_COUNT // 4, *shape))

    bar_counts = rng.integers(2, _MAX_BARS_PER_PATCH + 1, _PATCH_COUNT * 3 // 4)
    patch_indices = np.repeat(np.flatnonzero(np.arange(_PATCH_COUNT) % 4), bar_counts)
    bar_count = len(patch_indices)
    sizes = rng.permuted(rng.integers(1, (3, min(height, width) // 4 + 1), (bar_count, 2)), axis=1)
    corners = np.clip(rng.integers(1 - sizes, (height, width)), 0, (height, width) - sizes)
    colour_choices = rng.random((bar_count, 1))  # 50% white, 15% black, 35% a random colour
    colours = np.where(colour_choices < 0.65, colour_choices < 0.5, rng.integers(0, 2, (bar_count, channels)))
    for patch_index, (top, left), (row_count, column_count), colour in zip(
        patch_indices, corners.tolist(), sizes.tolist(), colours, strict=True
    ):
        region = np.s_[patch_index, :, top : top + row_count, left : left + column_count]
        masks[region], patterns[region] = 1, colour[:, None, None]
    return masks, patterns
