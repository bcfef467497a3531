"""Explicit backpropagation for a multilayer perceptron. Autograd's overhead is a third of such a model's step."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from fedloom.training.kernels.matrix_products import multiply_matrices, sum_outer_products, supports_arguments


@dataclass(frozen=True)
class Perceptron:
    """The linear layers of a module that has only ReLUs between them."""

    layers: list[nn.Linear]

    @classmethod
    def from_module(cls, module: nn.Module) -> Self | None:
        """Return None unless `module` is an `nn.Sequential` of `Flatten()` and linear layers with ReLUs between.

        Every layer must have its own trainable weight and bias, and there may be no hooks.
        """
        children = list(module) if type(module) is nn.Sequential else []
        layers = [child for child in children if isinstance(child, nn.Linear)]
        if list(map(type, children)) != [nn.Flatten, nn.Linear, *[nn.ReLU, nn.Linear] * (len(layers) - 1)]:
            return None
        parameters = [p for p in module.parameters() if p.requires_grad and not p._backward_hooks]
        if repr(children[0]) != repr(nn.Flatten()) or len(parameters) != 2 * len(layers):
            return None
        return cls(layers) if supports_arguments(*parameters) and not any(map(_is_patched, module.modules())) else None

    @torch.no_grad()
    def compute_gradients(self, inputs: Tensor, targets: Tensor) -> list[Tensor]:
        """Return the mean cross-entropy's gradient for each weight and bias. `targets` may be rows of probabilities."""
        *hidden_layers, output_layer = self.layers
        activations = [inputs.flatten(1)]
        for layer in hidden_layers:
            activations.append(multiply_matrices(activations[-1], layer.weight.t(), layer.bias, "relu"))
        output_gradient = multiply_matrices(activations[-1], output_layer.weight.t(), output_layer.bias).softmax(dim=1)
        if targets.dim() == 1:
            output_gradient.scatter_(1, targets[:, None], -1, reduce="add")
        else:
            output_gradient.mul_(targets.sum(dim=1, keepdim=True)).sub_(targets)
        output_gradient /= len(output_gradient)
        gradients: list[Tensor] = []
        for layer in reversed(self.layers):
            layer_inputs = activations.pop()
            gradients[:0] = sum_outer_products(output_gradient, layer_inputs), output_gradient.sum(dim=0)
            if activations:
                input_gradient = multiply_matrices(output_gradient, layer.weight)
                output_gradient = torch.ops.aten.threshold_backward.default(input_gradient, layer_inputs, 0)
        return gradients


def _is_patched(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any(hooks) or "forward" in vars(module)
