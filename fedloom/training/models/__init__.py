"""The built-in models, and loading a user's own."""

from collections.abc import Callable

from torch import nn

from fedloom.common import plugins
from fedloom.common.errors import UserError
from fedloom.data.samples import SampleSchema
from fedloom.training.models import lstm, resnet, small

BUILT_IN_MODELS: dict[str, Callable[[SampleSchema], nn.Module]] = {
    "linear": small.build_linear,
    "mlp": small.build_mlp,
    "cnn": small.build_cnn,
    "cnn3": small.build_cnn3,
    "lenet": small.build_lenet,
    "resnet18-light": resnet.build_light_resnet18,
    "resnet18": resnet.build_resnet18,
    "lstm": lstm.NextWordLSTM,
}


def build_module(source: str, schema: SampleSchema) -> nn.Module:
    """Build the module that `source` names: a built-in model, or a `module:function` from a local settings file."""
    if source in BUILT_IN_MODELS:
        return BUILT_IN_MODELS[source](schema)
    module = plugins.call_function(source)
    if not isinstance(module, nn.Module):
        raise UserError(f"{source} returned {type(module).__name__}. Return a torch.nn.Module.")
    return module
