"""Patch augmentation, the clients' part of the default defence."""

import numpy as np
import pytest
import torch

from fedloom.data.samples import SampleSchema
from fedloom.training.patch_augmentation import create_training_hooks, generate_patches
from fedloom.training.torch_model import TorchModel
from tests.core.synthetic_rounds import make_job

IMAGE_SCHEMA = SampleSchema(shape=(3, 16, 20), dtype="uint8", class_count=4)


def augment_batches(job, schema=IMAGE_SCHEMA, seed=0, batch_size=16):
    """Return two uniformly grey batches after an honest client's hooks."""
    hooks, batches = create_training_hooks(job, TorchModel("linear", schema, torch.device("cpu"), 0), seed), []
    for _ in range(2):
        inputs, targets = hooks.transform_batch(torch.full((batch_size, *schema.shape), 0.5), torch.arange(batch_size))
        assert targets.tolist() == list(range(batch_size))
        batches.append(inputs)
    return torch.stack(batches)


def count_patched_images(batches):
    return (batches != 0.5).flatten(2).any(dim=2).sum(dim=1).tolist()


@pytest.mark.parametrize(("fraction", "batch_size", "expected"), [(0.25, 16, 4), (1.0, 16, 16), (0.25, 1, 0)])
def test_the_stated_fraction_of_a_batch_is_patched_and_keeps_its_labels(fraction, batch_size, expected):
    batches = augment_batches(make_job("default", defence__marked_share=fraction), batch_size=batch_size)
    assert count_patched_images(batches) == [expected] * 2 and 0 <= batches.min() <= batches.max() <= 1


def test_greyscale_images_are_patched_on_request():
    grey = IMAGE_SCHEMA.model_copy(update={"shape": (1, 28, 28)})
    assert count_patched_images(augment_batches(make_job("default", defence__marked_share=0.5), grey)) == [8, 8]


def test_patches_follow_the_seed_and_change_from_batch_to_batch():
    first, repeated, other = (augment_batches(make_job("default"), seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, repeated) and not torch.equal(first, other) and not torch.equal(*first)


@pytest.mark.parametrize(
    ("job", "changes"),
    [
        (make_job("fld"), {}),
        (make_job("default", defence__marked_share=0.0), {}),
        (make_job("default"), {"shape": (3, 8, 8)}),
        (make_job("default"), {"shape": (1, 28, 28)}),
        (make_job("default"), {"shape": (400,)}),
        (make_job("default"), {"dtype": "float32"}),
    ],
)
def test_other_defences_and_all_but_colour_images_get_no_patches(job, changes):
    assert count_patched_images(augment_batches(job, IMAGE_SCHEMA.model_copy(update=changes))) == [0, 0]


def test_each_patch_is_small_and_together_they_cover_every_pixel():
    masks = np.concatenate([generate_patches((1, 28, 28), np.random.default_rng(seed))[0] for seed in range(20)])
    assert 0 < masks.mean(axis=(1, 2, 3)).min() <= masks.mean(axis=(1, 2, 3)).max() < 0.4
    assert (masks == 1).any(axis=0).all()
