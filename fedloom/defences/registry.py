"""Loading and running the defence that a job names. The registry's entries are in `fedloom.job.defence`."""

import importlib

import numpy as np

from fedloom.common import plugins
from fedloom.common.errors import UserError
from fedloom.defences.interface import Candidates, DefenceFunction, Ruling


def apply_defence(candidates: Candidates) -> Ruling:
    """Run the job's defence. Raise UserError if a user's defence fails or returns an invalid `Ruling`."""
    name, module = candidates.job.defence.name, candidates.job.defence.spec.module
    if module:
        filter_updates: DefenceFunction = importlib.import_module(module).filter_updates
        return filter_updates(candidates)
    custom_defence = plugins.call_function(name)
    try:
        ruling = custom_defence(candidates)
    except Exception as error:
        raise UserError(f"The defence of {name} failed: {plugins.describe_exception(error)}. Fix it.") from error
    if not isinstance(ruling, Ruling):
        raise UserError(f"The defence of {name} returned {type(ruling).__name__}. Return a fedloom.defences.Ruling.")
    if message := _find_ruling_error(ruling, candidates):
        raise UserError(f"The defence of {name} returned an invalid Ruling: {message}. Fix it.")
    return ruling


def _find_ruling_error(ruling: Ruling, candidates: Candidates) -> str | None:
    client_count, rejected, weights = len(candidates), ruling.rejected, ruling.weights
    parameter_shape = len(candidates.layout.parameters), client_count
    averaged_shape = len(candidates.layout.averaged), client_count
    sizes = {name: change.values.size for name, change in candidates.updates[0].changes.items()}
    if not isinstance(rejected, dict) or not all(
        position in range(client_count) and isinstance(reason, str) for position, reason in rejected.items()
    ):
        return f"Ruling.rejected must be a dict from positions, 0 to {client_count - 1}, to reasons"
    if weights is not None:
        if not _is_finite_array(weights, (client_count,)) or weights.min() < 0:
            return f"Ruling.weights must be an array of {client_count} finite, non-negative numbers"
        accepted = [position for position in range(client_count) if position not in rejected]
        if accepted and not weights[accepted].any():
            return f"Ruling.weights is zero at all accepted positions {accepted}"
    if ruling.clips is not None and not _is_finite_array(ruling.clips, parameter_shape, averaged_shape):
        return f"Ruling.clips must be a finite array of shape {list(parameter_shape)}"
    if ruling.flags is not None and not _is_finite_array(ruling.flags, parameter_shape):
        return f"Ruling.flags must be an array of shape {list(parameter_shape)}"
    if not all(name in sizes and _is_finite_array(change, (sizes[name],)) for name, change in ruling.changes.items()):
        return "Ruling.changes must map tensor names to flat, finite arrays of the tensors' sizes"
    if not all(_is_finite_array(np.array(entry), (np.size(entry),)) for entry in ruling.defence_state.values()):
        return "Ruling.defence_state (or memory) must map client indices to tuples of finite numbers"
    return None


def _is_finite_array(array: object, *allowed_shapes: tuple[int, ...]) -> bool:
    is_numeric = isinstance(array, np.ndarray) and array.dtype.kind in "bfiu" and array.shape in allowed_shapes
    return is_numeric and bool(np.isfinite(np.asarray(array)).all())
