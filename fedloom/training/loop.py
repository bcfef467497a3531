"""The local training loop: mini-batch gradient descent on one client's samples."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from fedloom.data.samples import Samples
from fedloom.job import TrainSettings
from fedloom.tensors.weights import Weights
from fedloom.training import devices
from fedloom.training.batch_minimum import BatchMinimum
from fedloom.training.gradients import compute_gradients
from fedloom.training.optimisers import create_optimiser_step
from fedloom.training.torch_model import BatchCallback, TorchModel
from fedloom.training.transfer import upload_arrays


class TrainingHooks:
    """Callbacks that customise the training loop. The defaults change nothing."""

    def transform_batch(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the batch to train on. The arguments are copies, and may be changed in place."""
        return inputs, targets

    def before_step(self, gradients: list[Tensor], parameters: list[Tensor]) -> None:
        """Change `gradients` in place before the optimiser step. Both lists follow `Layout.parameters`."""

    def after_step(self, parameters: list[Tensor]) -> None:
        """Change `parameters` in place after the optimiser step."""


_NO_HOOKS = TrainingHooks()


def fit(
    torch_model: TorchModel,
    initial_weights: Weights,
    samples: Samples,
    settings: TrainSettings,
    seed: int,
    hooks: TrainingHooks = _NO_HOOKS,
    batch_minimum: BatchMinimum | None = None,
) -> Weights:
    """Train from `initial_weights` and return the new weights. Class labels may also be rows of probabilities.

    With `batch_minimum`, `samples` must start with the local samples that it describes.
    """
    device = torch_model.device
    full_batch_size = max(settings.batch_size, batch_minimum.min_count if batch_minimum else 0)

    @devices.seed_generators(seed, device)
    @torch.no_grad()
    def run_steps(confirm_batch: BatchCallback) -> Weights:
        torch_model.load_weights(initial_weights)
        torch_model.module.train()
        inputs, targets = upload_arrays({"inputs": samples.inputs, "targets": samples.labels}, device).values()
        parameters = get_trainable_parameters(torch_model)
        regulariser = GradientRegulariser(parameters, settings)
        apply_step = create_optimiser_step(parameters, settings)
        for rows in _plan_batches(len(samples), settings, seed, device, batch_minimum):
            batch_inputs = torch_model.prepare_inputs(inputs.index_select(0, rows))
            batch = hooks.transform_batch(batch_inputs, targets.index_select(0, rows))
            is_full_batch = len(rows) == full_batch_size
            gradients = compute_gradients(torch_model, parameters, *batch, is_full_batch, settings.precision)
            regulariser.adjust_gradients(gradients)
            hooks.before_step(gradients, parameters)
            apply_step(gradients)
            hooks.after_step(parameters)
            confirm_batch()
        return torch_model.get_weights()

    return torch_model.run_optimised(run_steps)


class GradientRegulariser:
    """Applies the job's FedProx term and gradient-norm limit. Create it before the first optimiser step."""

    def __init__(self, parameters: list[Tensor], settings: TrainSettings) -> None:
        self._parameters, self._settings = parameters, settings
        self._global_parameters = [parameter.detach().clone() for parameter in parameters] if settings.proximal else []

    def adjust_gradients(self, gradients: list[Tensor]) -> None:
        """Add the proximal term's gradient to `gradients` and then clip their joint norm, in place."""
        proximal, max_norm = self._settings.proximal, self._settings.max_gradient_norm
        if proximal:
            torch._foreach_add_(
                gradients, torch._foreach_sub(self._parameters, self._global_parameters), alpha=proximal
            )
        if max_norm:
            torch._foreach_mul_(gradients, (max_norm / compute_norms(gradients).norm()).clamp_max(1))


def get_trainable_parameters(torch_model: TorchModel) -> list[Tensor]:
    """Return the module's trainable parameters, in the order of `Layout.parameters`."""
    state = torch_model.module.state_dict(keep_vars=True)
    return [state[name] for name in torch_model.layout.parameters]


def compute_norms(tensors: Iterable[Tensor]) -> Tensor:
    """Return the L2 norm of each tensor, as one float32 vector."""
    return torch.stack([norm.float() for norm in torch._foreach_norm(list(tensors))])


def _plan_batches(
    sample_count: int, settings: TrainSettings, seed: int, device: torch.device, batch_minimum: BatchMinimum | None
) -> Iterator[Tensor]:
    """Return the batches of `iterate_batches`, extended to `batch_minimum` if there is one."""
    rng = np.random.default_rng(seed)
    if not batch_minimum:
        return iterate_batches(sample_count, settings, rng, device)
    batches = (rows.numpy() for rows in iterate_batches(sample_count, settings, rng, torch.device("cpu")))
    extended_batches = batch_minimum.extend_batches(batches, rng.spawn(1)[0])
    return (upload_arrays({"rows": rows}, device)["rows"] for rows in extended_batches)


def iterate_batches(
    sample_count: int, settings: TrainSettings, rng: np.random.Generator, device: torch.device
) -> Iterator[Tensor]:
    """Yield the row indices of each step's batch.

    BatchNorm needs two samples, so a dataset of one sample is duplicated, and an epoch's single last sample joins the
    previous batch. With `settings.steps`, batches span epoch boundaries, so that every batch is full.
    """
    batch_size = min(settings.batch_size, max(sample_count, 2))

    def shuffle_rows() -> Tensor:
        rows = rng.permutation(sample_count) if sample_count > 1 else np.zeros(batch_size, np.int64)
        return upload_arrays({"rows": rows}, device)["rows"]

    if not settings.steps:
        for _ in range(settings.epochs):
            yield from shuffle_rows().tensor_split(list(range(batch_size, sample_count - (batch_size > 1), batch_size)))
        return
    pending_rows = shuffle_rows()
    for _ in range(settings.steps):
        if len(pending_rows) < batch_size:
            pending_rows = torch.cat([pending_rows, shuffle_rows()])
        rows, pending_rows = pending_rows[:batch_size], pending_rows[batch_size:]
        yield rows
