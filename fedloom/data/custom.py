"""Custom datasets: a user's function that returns a training and a test `torch.utils.data.Dataset`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from fedloom.common import plugins
from fedloom.common.errors import UserError
from fedloom.data.samples import Samples
from fedloom.tensors.weights import Array


def load_custom_dataset(reference: str, regression: bool) -> list[Samples]:
    """Call the function `reference` and read the one or two datasets that it returns into memory.

    Every sample is read once, so a random transform is applied once. With `regression`, labels are float32.
    """
    datasets = plugins.call_function(reference)
    if isinstance(datasets, Dataset):
        datasets = [datasets]
    elif not isinstance(datasets, tuple | list) or len(datasets) != 2:
        raise UserError(f"{reference} returned {type(datasets).__name__}. Return two datasets: training and test.")
    try:
        return [_read_dataset(dataset, regression) for dataset in datasets]
    except Exception as error:
        raise UserError(
            f"Cannot read the datasets of {reference}: {plugins.describe_exception(error)}. Each needs at least "
            "one item, and each item is an input of one fixed shape and one label."
        ) from error


def _read_dataset(dataset: Any, regression: bool) -> Samples:
    if type(dataset) is TensorDataset:
        inputs, labels = map(_to_array, dataset.tensors)
    else:
        is_indexable = not isinstance(dataset, IterableDataset)
        items: Iterable[Any] = (dataset[row] for row in range(len(dataset))) if is_indexable else dataset
        pairs = [(_to_array(sample), _to_array(label)) for sample, label in items]
        inputs, labels = np.stack([pair[0] for pair in pairs]), np.stack([pair[1] for pair in pairs])
    if labels.size != len(labels) or not len(labels):
        raise ValueError("the labels are not one number a sample")
    if not regression and (labels != labels.round()).any():
        raise ValueError('the labels are not class numbers; to predict a number, set model.loss to "mse"')
    if inputs.dtype.kind not in "biuf":
        raise ValueError("the inputs are not numbers")
    return Samples(inputs, labels.reshape(-1).astype(np.float32 if regression else np.int64))


def _to_array(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if hasattr(value, "getbands"):  # a PIL image
        return np.atleast_3d(np.asarray(value)).transpose(2, 0, 1)
    return np.asarray(value)
