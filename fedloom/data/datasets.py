"""Locating and opening a dataset that has its own training and test split."""

import gzip
import importlib.util
from pathlib import Path

import numpy as np

from fedloom.common.errors import UserError
from fedloom.data import custom, image_decoder, parquet, tiny_imagenet, torchvision_files
from fedloom.data.samples import LazyDataset, Samples
from fedloom.job import DataSettings, is_function_reference

DOWNLOAD_DIRECTORY = Path("data")


def open_dataset(settings: DataSettings, regression: bool = False) -> tuple[LazyDataset, LazyDataset]:
    """Return the training and test sets of `settings.dataset`, downloading them if `settings.path` is not set."""
    if is_function_reference(settings.dataset):
        splits = custom.load_custom_dataset(settings.dataset, regression)
        if len(splits) != 2:
            raise UserError(f"{settings.dataset} returned one dataset. Return two: training and test.")
        return _wrap_samples(*splits)
    if settings.dataset == "digits":
        return _wrap_samples(*_load_digits())
    is_tiny_imagenet = settings.dataset == "tiny-imagenet"
    if settings.path is None and not is_tiny_imagenet:
        return _wrap_samples(*torchvision_files.download_dataset(settings.dataset, DOWNLOAD_DIRECTORY))
    directory = (
        tiny_imagenet.download_dataset(DOWNLOAD_DIRECTORY)
        if settings.path is None
        else Path(settings.path).expanduser()
    )
    if not directory.is_dir():
        raise UserError(
            f"data.path: there is no directory {directory.absolute()}. Specify the directory that contains "
            f"{settings.dataset}, or omit the setting to download it."
        )
    if is_tiny_imagenet and (split_files := tiny_imagenet.find_images(directory)):
        train, test = (image_decoder.build_lazy_dataset(split, tiny_imagenet.SHAPE) for split in split_files)
        return train, test
    if not is_tiny_imagenet and (torchvision_splits := torchvision_files.load_dataset(settings.dataset, directory)):
        return _wrap_samples(*torchvision_splits)
    if files := parquet.find_split_files(directory):
        train, test = (
            LazyDataset(*parquet.read_images(split, 1 if "mnist" in settings.dataset else 3)) for split in files
        )
        return train, test
    raise UserError(
        f"data.path: {directory.absolute()} holds neither the usual files of {settings.dataset} nor train-*.parquet "
        "and test-*.parquet. Specify the directory that does, or omit the setting to download it."
    )


def _wrap_samples(train: Samples, test: Samples) -> tuple[LazyDataset, LazyDataset]:
    return LazyDataset.from_samples(train), LazyDataset.from_samples(test)


def _load_digits() -> tuple[Samples, Samples]:
    """Read the UCI digits in scikit-learn's files, avoiding its slow import. Every fifth sample is a test sample."""
    package = importlib.util.find_spec("sklearn")
    assert package and package.origin
    with gzip.open(Path(package.origin).parent / "datasets/data/digits.csv.gz") as file:
        table = np.loadtxt(file, delimiter=",", dtype=np.int64)
    samples = Samples((table[:, :-1] * 255 // 16).astype(np.uint8).reshape(-1, 1, 8, 8), table[:, -1])
    is_test = np.arange(len(samples)) % 5 == 0
    return samples[~is_test], samples[is_test]
