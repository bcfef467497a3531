"""A wrapper that gives any `torch.nn.Module` one interface for weights, losses and predictions."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.common import plugins
from fedloom.common.errors import UserError
from fedloom.data.samples import Samples, SampleSchema
from fedloom.job.data import LossSettings
from fedloom.tensors.weights import Array, BytesLike, Layout, MalformedError, Weights, find_mismatch, from_bytes
from fedloom.training import devices
from fedloom.training.kernels import KernelMode
from fedloom.training.kernels.matrix_products import SecondDerivativeError
from fedloom.training.kernels.perceptron import Perceptron
from fedloom.training.losses import create_loss_function
from fedloom.training.models import build_module
from fedloom.training.transfer import download_tensors, to_tensor, upload_arrays

PREDICTION_BATCH_SIZE = 100
_TEXT_BATCH_SIZE = PREDICTION_BATCH_SIZE // 5
"""Smaller, because a language model outputs one score per vocabulary entry for each token."""
MAX_CUSTOM_METRICS = 32
_VIEW_ERROR_TEXT = "view size is not compatible"
"""How torch's message begins when a module calls `.view` on a channels-last tensor."""

T = TypeVar("T")
TensorTransform = Callable[[Tensor], Tensor]
BatchCallback = Callable[[], None]


def _return_unchanged(tensor: Tensor) -> Tensor:
    return tensor


class TorchModel:
    """A torch module with its loss function, which loads and returns its weights as named NumPy arrays."""

    def __init__(
        self,
        source: str,
        schema: SampleSchema,
        device: torch.device,
        seed: int,
        loss_settings: LossSettings | None = None,
    ) -> None:
        """Build the module that `source` names and check it against `schema`. `seed` fixes its initial weights."""
        self.source, self.schema, self.device = source, schema, torch.device("cpu")
        self._loss_function = create_loss_function(loss_settings or LossSettings(), schema, device)
        with devices.seed_generators(seed, self.device):
            self.module = build_module(source, schema)
            self._dtype = next((p.dtype for p in self.module.parameters() if p.is_floating_point()), torch.float32)
            self._channels_last = False
            self._kernel_mode: AbstractContextManager[object] = nullcontext()
            self._check_output_shape()  # its forward pass also initialises lazy layers
        self.device = device
        self.module.to(device)
        self.layout = _infer_layout(self.module)
        if not self.layout.parameters:
            raise UserError(f"The model {source} has no trainable weights. Set requires_grad on some parameters.")
        self._signature = {name: (array.shape, array.dtype) for name, array in self.get_weights().items()}
        self._non_persistent_buffers = {
            name: buffer.clone() for name, buffer in self.module.named_buffers() if name not in self._signature
        }
        has_custom_step = hasattr(self.module, "fedloom_step")
        uses_cross_entropy = self._loss_function is nn.functional.cross_entropy and not has_custom_step
        self.perceptron = Perceptron.from_module(self.module) if uses_cross_entropy else None
        """Set if the module's gradients can be computed without autograd."""
        if any(isinstance(submodule, nn.Conv2d) for submodule in self.module.modules()):
            self._set_channels_last(True)

    def load_weights(self, weights: Weights) -> None:
        """Load `weights` and reset non-persistent buffers, so that no state remains from the previous client."""
        self.module.load_state_dict(upload_arrays(weights, self.device), strict=False)
        for name, buffer in self._non_persistent_buffers.items():
            submodule_name, _, attribute = name.rpartition(".")
            setattr(self.module.get_submodule(submodule_name), attribute, buffer.clone())

    def get_weights(self) -> dict[str, Array]:
        """Return a copy of the tensors in the module's state dict."""
        state = self.module.state_dict(keep_vars=True)
        return download_tensors({name: value for name, value in state.items() if isinstance(value, Tensor)})

    def parse_weights(self, content: BytesLike) -> Weights:
        """Parse a safetensors file. Raise `MalformedError` unless its names, shapes and dtypes are this model's."""
        weights = from_bytes(content)
        if mismatch := find_mismatch(weights, self._signature):
            raise MalformedError(mismatch)
        return weights

    def parse_checkpoint(self, content: bytes, file_name: str) -> Weights:
        """Parse a user's checkpoint. It may use another float precision, and store a tied tensor under one name."""
        try:
            weights = from_bytes(content)
            tensor_ids = {name: id(tensor) for name, tensor in self.module.state_dict(keep_vars=True).items()}
            arrays_by_id = {tensor_ids[name]: array for name, array in weights.items() if name in tensor_ids}
            for name, (_, dtype) in self._signature.items():
                if (array := arrays_by_id.get(tensor_ids[name])) is not None:
                    are_floats = "float" in array.dtype.name and "float" in dtype.name
                    weights[name] = array.astype(dtype) if are_floats else array
            if mismatch := find_mismatch(weights, self._signature):
                raise MalformedError(mismatch)
        except MalformedError as error:
            raise UserError(
                f"model.start: cannot use {file_name}: {error}. Name a safetensors file of this model."
            ) from error
        return weights

    def prepare_inputs(self, inputs: Tensor) -> Tensor:
        """Convert a batch to the module's float dtype, and scale uint8 pixels to [0, 1]. Token ids are unchanged."""
        if inputs.dtype == torch.uint8:
            return inputs.to(self._dtype).div_(255)
        return inputs.to(self._dtype) if inputs.is_floating_point() else inputs

    def compute_scores(self, inputs: Tensor) -> Tensor:
        """Run the forward pass on a prepared batch, and return float32 logits or regression outputs."""
        if self._channels_last and inputs.dim() == 4:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        with self._kernel_mode:
            output = self.module(inputs)
        scores = _extract_logits(output).float()
        return scores[:, None] if self.schema.is_regression and scores.dim() == 1 else scores

    def compute_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the training loss of a prepared batch. A module's own `fedloom_step` replaces the job's loss."""
        if custom_step := getattr(self.module, "fedloom_step", None):
            with self._kernel_mode:
                loss: Tensor = custom_step(inputs, self._normalise_targets(targets))
            return loss
        return self._loss_function(self.compute_scores(inputs), self._normalise_targets(targets))

    def compute_sample_loss(self, sample: Tensor, target: Tensor) -> Tensor:
        """Return the job's loss of one prepared sample, which the module receives as a batch of one."""
        scores = self.compute_scores(sample[None]).reshape(1, *target.shape, -1)  # The module may squeeze the batch.
        return self._loss_function(scores, self._normalise_targets(target[None]))

    def copy_for_training(self) -> Self:
        """Return an independent copy in training mode, without the channels-last format, which `vmap` rejects."""
        # `deepcopy` refuses a tensor that has a gradient function, such as the weight that `weight_norm` caches.
        memo: dict[int, Any] = {
            id(value): value.detach().clone()
            for submodule in self.module.modules()
            for value in (*vars(submodule).values(), *submodule.buffers(recurse=False))
            if isinstance(value, Tensor) and not value.is_leaf
        }
        model_copy = copy.copy(self)
        model_copy.module = copy.deepcopy(self.module, memo)
        if not model_copy.module.training:
            model_copy.module.train()
        model_copy._set_channels_last(False)
        return model_copy

    def predict_scores(
        self,
        weights: Weights,
        inputs: Array,
        transform_inputs: TensorTransform = _return_unchanged,
        reduce_scores: TensorTransform = _return_unchanged,
    ) -> Tensor:
        """Return the scores that `weights` give each of `inputs`, as a CPU tensor.

        `transform_inputs` is applied to each prepared batch, and `reduce_scores` to its scores: a language model's
        are too large to keep.
        """

        def score_batch(batch: Tensor) -> Tensor:
            return reduce_scores(self.compute_scores(transform_inputs(batch)))

        return torch.cat(self._map_batches(weights, score_batch, inputs)).cpu()

    def predict_values(self, weights: Weights, inputs: Array) -> Array:
        """Return a regression model's predictions, in the label's own unit."""
        centre, half_range = self.schema.label_scale
        values: Array = self.predict_scores(weights, inputs)[:, 0].double().numpy() * half_range + centre
        return values

    def compute_custom_metrics(self, weights: Weights, samples: Samples) -> dict[str, Array]:
        """Return the per-sample values of the module's `fedloom_metrics`, or {} if it has no such method."""
        if not (compute_metrics := getattr(self.module, "fedloom_metrics", None)):
            return {}

        def measure_batch(inputs: Tensor, labels: Tensor) -> dict[str, Array]:
            metrics = compute_metrics(inputs, self._normalise_targets(labels))
            values = download_tensors({name: torch.as_tensor(value) for name, value in metrics.items()})
            if len(values) > MAX_CUSTOM_METRICS or not all(re.fullmatch(r"[\w .@-]{1,50}", name) for name in values):
                raise ValueError(f"fedloom_metrics may return {MAX_CUSTOM_METRICS} plain names of up to 50 characters")
            if any(value.size != len(labels) for value in values.values()):
                raise ValueError("fedloom_metrics must return one number for each sample, not their mean")
            return {name: value.reshape(-1).astype(np.float64) for name, value in values.items()}

        batches = self._map_batches(weights, measure_batch, samples.inputs, samples.labels)
        return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}

    def run_optimised(self, batch_loop: Callable[[BatchCallback], T]) -> T:
        """Run `batch_loop` with channels-last tensors and our CPU kernels, or without if the module rejects them.

        `batch_loop` must load its own weights and seed, and call its argument after each batch. Its first batch is the
        compatibility probe: a `RuntimeError` there restarts the loop unoptimised. After that batch, only an error
        that identifies an optimisation as its cause does. Every other error becomes a `UserError` at once.

        The outcome of the probe is not cached, because it depends on the batch size and on the mode, and a client's
        result must not depend on which clients the process trained before.
        """
        probe_passed = False

        def confirm_batch() -> None:
            nonlocal probe_passed
            probe_passed = True

        try:
            if self._channels_last or self.device.type == "cpu":
                try:
                    with self._enable_kernels():
                        return batch_loop(confirm_batch)
                except RuntimeError as error:
                    if probe_passed and not self._is_caused_by_optimisation(error):
                        raise
            with self._disable_channels_last():
                return batch_loop(confirm_batch)
        except Exception as error:
            cause = plugins.describe_exception(error)
            raise UserError(f"The model failed: {cause}. Check it against the job.") from error

    def _is_caused_by_optimisation(self, error: RuntimeError) -> bool:
        return isinstance(error, SecondDerivativeError) or (self._channels_last and _VIEW_ERROR_TEXT in str(error))

    @contextmanager
    def _enable_kernels(self) -> Iterator[None]:
        if self.device.type == "cpu":
            self._kernel_mode = KernelMode()
        try:
            yield
        finally:
            self._kernel_mode = nullcontext()

    @contextmanager
    def _disable_channels_last(self) -> Iterator[None]:
        if was_enabled := self._channels_last:
            self._set_channels_last(False)
        try:
            yield
        finally:
            if was_enabled:
                self._set_channels_last(True)

    def _set_channels_last(self, enabled: bool) -> None:
        self._channels_last = enabled
        memory_format = torch.channels_last if enabled else torch.contiguous_format
        for submodule in self.module.modules():
            if isinstance(submodule, nn.Conv2d):
                for weight in submodule.parameters(recurse=False):
                    if weight.dim() == 4:
                        weight.data = torch.empty_like(weight.data, memory_format=memory_format).copy_(weight.data)

    def _map_batches(self, weights: Weights, function: Callable[..., T], *arrays: Array) -> list[T]:
        """Call `function` in evaluation mode on each prepared batch of `arrays[0]` and the same rows of the others."""

        def run_batches(confirm_batch: BatchCallback) -> list[T]:
            self.load_weights(weights)
            self.module.eval()
            batch_size, results = _TEXT_BATCH_SIZE if self.schema.vocabulary_size else PREDICTION_BATCH_SIZE, []
            with torch.no_grad(), devices.seed_generators(0, self.device):
                splits = (to_tensor(array).to(self.device).split(batch_size) for array in arrays)
                for inputs, *other_columns in zip(*splits, strict=True):
                    results.append(function(self.prepare_inputs(inputs), *other_columns))
                    confirm_batch()
            return results

        return self.run_optimised(run_batches)

    def _normalise_targets(self, targets: Tensor) -> Tensor:
        centre, half_range = self.schema.label_scale
        return (targets - centre) / half_range if self.schema.is_regression else targets

    def _check_output_shape(self) -> None:
        schema = self.schema
        try:
            with torch.no_grad():
                self.module.cpu().eval()
                zeros = to_tensor(np.zeros((2, *schema.shape), schema.dtype))
                shape = self.compute_scores(self.prepare_inputs(zeros)).shape
        except Exception as error:
            raise UserError(
                f"The model {self.source} cannot take samples shaped {list(schema.shape)}: "
                f"{plugins.describe_exception(error)}. Choose a model that fits the data."
            ) from error
        expected = (2, *schema.shape, schema.vocabulary_size) if schema.vocabulary_size else (2, schema.class_count)
        if shape[:-1] != expected[:-1] or shape[-1] < expected[-1] or (schema.is_regression and shape != expected):
            raise UserError(
                f"The model {self.source} maps 2 samples to scores shaped {list(shape)}, but the data needs "
                f"{list(expected)}. Give it one output for each class or word, or a single output for regression."
            )


def _extract_logits(output: Any) -> Tensor:
    """Unwrap a module's output: a tensor, the first item of a tuple or mapping, or whatever is named `logits`."""
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else next(iter(output.values()))
    output = getattr(output, "logits", output)
    scores: Tensor = output[0] if isinstance(output, tuple | list) else output
    return scores


def _infer_layout(module: nn.Module) -> Layout:
    """Classify the entries of the module's state dict. Frozen parameters belong to no group."""
    parameters, buffers, integer_buffers, tied_weights = [], [], [], []
    first_names: dict[int, str] = {}
    state = module.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor) or (isinstance(tensor, nn.Parameter) and not tensor.requires_grad):
            continue
        if (first_name := first_names.setdefault(id(tensor), name)) != name:
            tied_weights.append((name, first_name))
        elif isinstance(tensor, nn.Parameter):
            parameters.append(name)
        elif tensor.is_floating_point() or tensor.is_complex():
            buffers.append(name)
        else:
            integer_buffers.append(name)
    return Layout(
        parameters=tuple(parameters),
        buffers=tuple(buffers),
        integer_buffers=tuple(integer_buffers),
        tied_weights=tuple(tied_weights),
    )
