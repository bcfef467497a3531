"""Matrix products through oneDNN. Torch uses MKL, which leaves half of an AMD CPU's vector width unused."""

import torch
from torch import Tensor

AVAILABLE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
MIN_MULTIPLICATIONS = 1_000_000
"""Below this size, oneDNN's call overhead exceeds its gain."""


class SecondDerivativeError(RuntimeError):
    """A module differentiates a kernel's gradient. `TorchModel.run_optimised` then uses torch's own functions."""


def supports_arguments(*arguments: object) -> bool:
    """Return whether oneDNN is available, autocast is off, and all tensors in `arguments` are dense CPU float32."""
    tensors = (argument for argument in arguments if isinstance(argument, Tensor))
    are_supported = all(
        t.is_cpu and t.dtype == torch.float32 and t.layout == torch.strided and not t.is_nested for t in tensors
    )
    return AVAILABLE and are_supported and not torch.is_autocast_enabled("cpu")


def multiply_matrices(left: Tensor, right: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    """Return `activation(left @ right + bias)`, outside autograd. `activation` is "none" or "relu".

    A transposed `right` costs nothing, while a transposed `left` is copied.
    """
    if left.numel() * right.shape[1] < MIN_MULTIPLICATIONS and bias is None and activation == "none":
        return left @ right
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right.t(), bias, activation, [], "")
    return result


def sum_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.T @ right`, in the operand order that transposes fewer values."""
    if left.numel() <= right.numel() + left.shape[1] * right.shape[1]:
        return multiply_matrices(left.t(), right)
    return multiply_matrices(right.t(), left).t()


def reject_second_derivatives() -> None:
    """Raise `SecondDerivativeError` if autograd is recording the calling `backward` method."""
    if torch.is_grad_enabled():
        raise SecondDerivativeError("this kernel has no second derivative")
