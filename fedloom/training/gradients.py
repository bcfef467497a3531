"""The gradient of a batch's loss. On a GPU, a built-in model replays one CUDA graph to avoid launch overhead."""

from contextlib import nullcontext
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fedloom.training.models import BUILT_IN_MODELS
from fedloom.training.torch_model import TorchModel


def compute_gradients(
    torch_model: TorchModel,
    parameters: list[Tensor],
    inputs: Tensor,
    targets: Tensor,
    is_full_batch: bool,
    precision: str = "float32",
) -> list[Tensor]:
    """Return one dense gradient per parameter, valid until the next call.

    A graph is captured only if `is_full_batch`, since other batch sizes are too rare to repay the capture.
    """
    if torch_model.perceptron and precision == "float32":
        return torch_model.perceptron.compute_gradients(inputs, targets)
    if not (is_full_batch and inputs.is_cuda and inputs.is_floating_point() and torch_model.source in BUILT_IN_MODELS):
        return _run_autograd(torch_model, parameters, inputs, targets, precision)
    graphs, key = _GRAPHS.setdefault(torch_model, {}), (inputs.shape, targets.shape, precision)
    if key not in graphs:
        graphs[key] = _GradientGraph(torch_model, parameters, inputs, targets, precision)
    return graphs[key].replay_batch(inputs, targets)


def _run_autograd(
    torch_model: TorchModel, parameters: list[Tensor], inputs: Tensor, targets: Tensor, precision: str
) -> list[Tensor]:
    for parameter in parameters:
        parameter.grad = None  # a failed backward pass may have left one
    use_autocast, device_type = precision == "bfloat16", torch_model.device.type
    with torch.enable_grad():
        with torch.autocast(device_type, torch.bfloat16, cache_enabled=False) if use_autocast else nullcontext():
            loss = torch_model.compute_loss(inputs, targets)
        loss.backward()
    gradients = []
    for parameter in parameters:
        gradient, parameter.grad = parameter.grad, None
        gradients.append(torch.zeros_like(parameter) if gradient is None else gradient.to_dense())
    return gradients


class _GradientGraph:
    """A CUDA graph of the forward and backward pass for one batch shape. Capturing it leaves buffers unchanged."""

    def __init__(
        self, torch_model: TorchModel, parameters: list[Tensor], inputs: Tensor, targets: Tensor, precision: str
    ) -> None:
        self._inputs, self._targets = inputs.clone(), targets.clone()
        saved_buffers = [(buffer, buffer.clone()) for buffer in torch_model.module.buffers()]
        stream = torch.cuda.Stream(inputs.device)
        stream.wait_stream(torch.cuda.current_stream(inputs.device))
        with torch.cuda.stream(stream):  # warm-up: CUDA libraries initialise on first use, which must not be captured
            _run_autograd(torch_model, parameters, self._inputs, self._targets, precision)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._gradients = _run_autograd(torch_model, parameters, self._inputs, self._targets, precision)
        for buffer, saved_value in saved_buffers:
            buffer.copy_(saved_value)

    def replay_batch(self, inputs: Tensor, targets: Tensor) -> list[Tensor]:
        """Replay the graph on a new batch. The next replay overwrites the returned gradients."""
        self._inputs.copy_(inputs)
        self._targets.copy_(targets)
        self._graph.replay()
        return self._gradients


_GRAPHS: WeakKeyDictionary[TorchModel, dict[tuple[torch.Size, torch.Size, str], _GradientGraph]] = WeakKeyDictionary()
