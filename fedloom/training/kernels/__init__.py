"""Faster x86 implementations of a few torch functions, for any module that calls them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedloom.training.kernels.linear import try_linear
from fedloom.training.kernels.matrix_products import supports_arguments
from fedloom.training.kernels.winograd import try_conv2d

_KERNELS: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    functional.linear: try_linear,
    functional.conv2d: try_conv2d,
}
"""Each kernel returns None for arguments that it does not support, or on which torch is as fast."""


class KernelMode(TorchFunctionMode):
    """A context manager inside which our kernels replace torch's functions."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kernel = _KERNELS.get(func)
        if kernel and not kwargs and not types and supports_arguments(*args) and (result := kernel(*args)) is not None:
            return result
        return func(*args, **kwargs or {})
