"""The client's optimisers. Each updates all parameters in one call, and its state is reset every round."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedloom.job import TrainSettings

OptimiserStep = Callable[[list[Tensor]], None]
"""Updates the parameters from their gradients, which it may overwrite."""


def create_optimiser_step(parameters: list[Tensor], settings: TrainSettings) -> OptimiserStep:
    """Return the step function of a new optimiser of the type `settings.optimiser`."""
    create_step = _create_sgd_step if settings.optimiser == "sgd" else _create_adam_step
    return create_step(parameters, settings)


def _create_sgd_step(parameters: list[Tensor], settings: TrainSettings) -> OptimiserStep:
    """Equivalent to `torch.optim.SGD`, which takes a second to import torch's compiler."""
    velocities = [torch.zeros_like(parameter) for parameter in parameters] if settings.momentum else []

    def apply_step(gradients: list[Tensor]) -> None:
        if settings.weight_decay:
            torch._foreach_add_(gradients, parameters, alpha=settings.weight_decay)
        if velocities:
            torch._foreach_mul_(velocities, settings.momentum)
            torch._foreach_add_(velocities, gradients)
        torch._foreach_add_(parameters, velocities or gradients, alpha=-settings.learning_rate)

    return apply_step


def _create_adam_step(parameters: list[Tensor], settings: TrainSettings) -> OptimiserStep:
    """Adam or AdamW. Half-precision parameters get a float32 master copy, since Adam's ε underflows in 16 bits."""
    master_copies = [p.detach().float() if p.element_size() < 4 else p.detach() for p in parameters]
    optimiser_type = torch.optim.AdamW if settings.optimiser == "adamw" else torch.optim.Adam
    optimiser = optimiser_type(
        master_copies, lr=settings.learning_rate, weight_decay=settings.weight_decay, foreach=True
    )

    def apply_step(gradients: list[Tensor]) -> None:
        for master_copy, gradient in zip(master_copies, gradients, strict=True):
            master_copy.grad = gradient.to(master_copy.dtype)
        optimiser.step()
        for parameter, master_copy in zip(parameters, master_copies, strict=True):
            if parameter.dtype != master_copy.dtype:
                parameter.copy_(master_copy)

    return apply_step
