"""Conversion between NumPy arrays and tensors. Each GPU copy synchronises, so tensors of one dtype move in one copy."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedloom.tensors.weights import Array, Weights, is_bfloat16


def to_tensor(array: Array) -> Tensor:
    """Return a CPU tensor that shares the memory of `array`, or of a copy if `array` is read-only."""
    array = np.require(array, requirements="W")
    if is_bfloat16(array):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def upload_arrays(arrays: Weights, device: torch.device) -> dict[str, Tensor]:
    """Return `arrays` as tensors on `device`. On the CPU, the tensors share the arrays' memory."""
    tensors = {name: to_tensor(array) for name, array in arrays.items()}
    return tensors if device.type == "cpu" else _move_by_dtype(tensors, device)


def download_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    """Return contiguous NumPy copies of `tensors`."""
    copies = {name: tensor.detach() for name, tensor in tensors.items()}
    if all(tensor.is_cpu for tensor in copies.values()):
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in copies.items()}
    else:
        copies = _move_by_dtype(copies, torch.device("cpu"))
    return {name: _to_array(copy) for name, copy in copies.items()}


def _move_by_dtype(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    moved: dict[str, Tensor] = {}
    for dtype in {tensor.dtype for tensor in tensors.values()}:
        group = {name: tensor for name, tensor in tensors.items() if tensor.dtype == dtype}
        concatenated = torch.cat([tensor.reshape(-1) for tensor in group.values()]).to(
            device, non_blocking=device.type == "cuda"
        )
        chunks = concatenated.split([tensor.numel() for tensor in group.values()])
        moved |= {name: chunk.view(tensor.shape) for (name, tensor), chunk in zip(group.items(), chunks, strict=True)}
    return {name: moved[name] for name in tensors}


def _to_array(tensor: Tensor) -> Array:
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy()
    import ml_dtypes  # the import takes 0.3 s

    array: Array = tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return array
