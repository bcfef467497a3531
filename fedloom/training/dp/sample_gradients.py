"""Clipped per-sample gradients that are correct for any model and any weights.

The model only ever runs on a batch of one sample, so no sample can influence another's gradient. `torch.func.vmap`
vectorises that; a model that it cannot transform, such as one that branches on its input, runs in a loop.
"""

import logging
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from fedloom.common import plugins
from fedloom.training.loop import get_trainable_parameters
from fedloom.training.torch_model import TorchModel

log = logging.getLogger("fedloom")

_MAX_CHUNK_VALUES = 1 << 24
"""The number of per-sample gradient values that are held at once, unless one sample has more."""
_MAX_CHUNK_SAMPLES = 256
_NORM_FLOOR = 1e-6
"""Added to each norm, which could otherwise underflow to zero."""


class _SampleLoss(nn.Module):
    """The loss of one sample as a module's output, which is what `functional_call` computes."""

    def __init__(self, torch_model: TorchModel) -> None:
        super().__init__()
        self.module, self._torch_model = torch_model.module, torch_model

    def forward(self, sample: Tensor, target: Tensor) -> Tensor:
        return self._torch_model.compute_sample_loss(sample, target)


class GradientClipper:
    """Computes the sum of a batch's clipped gradients, for the trainable `parameters` of `torch_model`."""

    def __init__(self, torch_model: TorchModel, clip: float) -> None:
        self.parameters, self._clip = get_trainable_parameters(torch_model), clip
        self._sample_loss = _SampleLoss(torch_model)
        names = {id(parameter): name for name, parameter in self._sample_loss.named_parameters()}
        self._parameter_names = [names[id(parameter)] for parameter in self.parameters]
        value_count = sum(parameter.numel() for parameter in self.parameters)
        self._chunk_size = min(max(_MAX_CHUNK_VALUES // value_count, 1), _MAX_CHUNK_SAMPLES)
        self._is_vectorised = True
        self._has_logged_failure = False

    def sum_clipped_gradients(self, inputs: Tensor, targets: Tensor) -> list[Tensor]:
        """Return the sum over a prepared batch. A sample on which the model fails contributes zero.

        Neither an error nor a non-finite value is propagated, since either would reveal its sample despite the noise.
        """
        sums = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in self.parameters]
        for start in range(0, len(inputs), self._chunk_size):
            chunk = inputs[start : start + self._chunk_size], targets[start : start + self._chunk_size]
            if gradients := self._compute_vectorised(*chunk):
                self._add_clipped(sums, gradients)
                continue
            for sample, target in zip(*chunk, strict=True):
                try:
                    gradients = self.compute_sample_gradient(sample, target)
                except Exception as error:
                    self._log_failure(error)
                else:
                    self._add_clipped(sums, [gradient[None] for gradient in gradients])
        return sums

    def compute_sample_gradient(self, sample: Tensor, target: Tensor) -> list[Tensor]:
        """Return one sample's gradient, unclipped. It is zero for a parameter that the sample does not use."""
        parameters = [parameter.detach().clone().requires_grad_() for parameter in self.parameters]
        with torch.enable_grad():
            loss = self._compute_loss(parameters, sample.clone(), target, self._copy_state())
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return [gradient.to_dense() for gradient in gradients]

    def _compute_vectorised(self, inputs: Tensor, targets: Tensor) -> list[Tensor] | None:
        """Return each parameter's gradients with one row per sample, or None if `vmap` fails on this model."""
        if not self._is_vectorised:
            return None
        parameters, state = [parameter.detach().clone() for parameter in self.parameters], self._copy_state()

        def compute_loss(parameters: list[Tensor], sample: Tensor, target: Tensor) -> Tensor:
            return self._compute_loss(parameters, sample, target, state)

        compute_gradients = vmap(grad(compute_loss), in_dims=(None, 0, 0), randomness="different")
        try:
            with warnings.catch_warnings(action="ignore"):  # torch warns of each operator without a batching rule
                return [gradient.to_dense() for gradient in compute_gradients(parameters, inputs.clone(), targets)]
        except Exception:
            self._is_vectorised = False
            return None

    def _compute_loss(
        self, parameters: Sequence[Tensor], sample: Tensor, target: Tensor, state: Mapping[str, Tensor]
    ) -> Tensor:
        tensors = {**state, **dict(zip(self._parameter_names, parameters, strict=True))}
        loss: Tensor = functional_call(self._sample_loss, tensors, (sample, target))
        return loss

    def _copy_state(self) -> dict[str, Tensor]:
        """Copy the buffers, so that whatever a forward pass writes to them is discarded."""
        return {name: buffer.clone() for name, buffer in self._sample_loss.named_buffers()}

    def _add_clipped(self, sums: list[Tensor], gradients: list[Tensor]) -> None:
        rows = [gradient.reshape(len(gradient), -1).float() for gradient in gradients]
        norms = torch.stack([torch.linalg.vector_norm(row, dim=1) for row in rows]).norm(dim=0)
        if not (is_finite := norms.isfinite()).all():
            rows, norms = [row[is_finite] for row in rows], norms[is_finite]
        factors = (self._clip / (norms + _NORM_FLOOR)).clamp_max(1)
        for total, row in zip(sums, rows, strict=True):
            total += (factors @ row).view(total.shape)

    def _log_failure(self, error: Exception) -> None:
        if not self._has_logged_failure:
            self._has_logged_failure = True
            log.warning("The model failed on a sample, which is skipped: %s", plugins.describe_exception(error))
