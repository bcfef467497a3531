"""A linear layer whose forward and backward passes use oneDNN."""

from typing import Any

import torch
from torch import Tensor

from fedloom.training.kernels.matrix_products import (
    MIN_MULTIPLICATIONS,
    multiply_matrices,
    reject_second_derivatives,
    sum_outer_products,
)


def try_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Compute `functional.linear`, or return None if the product is small or an argument is unsupported."""
    if weight.dim() != 2 or inputs.numel() * len(weight) < MIN_MULTIPLICATIONS:
        return None
    if inputs.shape[-1] != weight.shape[1] or not weight.is_contiguous():
        return None
    if bias is not None and (bias.shape != weight.shape[:1] or not bias.is_contiguous()):
        return None
    outputs: Tensor = _Linear.apply(inputs.contiguous().view(-1, weight.shape[1]), weight, bias)
    return outputs if inputs.dim() == 2 else outputs.view(*inputs.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return multiply_matrices(inputs, weight.t(), bias)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        reject_second_derivatives()
        (inputs, weight), output_gradient = ctx.saved_tensors, output_gradient.contiguous()
        return (
            multiply_matrices(output_gradient, weight) if ctx.needs_input_grad[0] else None,
            sum_outer_products(output_gradient, inputs) if ctx.needs_input_grad[1] else None,
            output_gradient.sum(dim=0) if ctx.needs_input_grad[2] else None,
        )
