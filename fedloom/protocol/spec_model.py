"""Building the model that a job spec names, from the operator's own code."""

import threading
from collections.abc import Mapping

import torch

from fedloom.common.errors import UserError
from fedloom.protocol.job_spec import JobSpec
from fedloom.tensors.weights import compute_digest
from fedloom.training.models import BUILT_IN_MODELS
from fedloom.training.torch_model import TorchModel

MODEL_BUILD_LOCK = threading.Lock()
"""Held while a model is built, because its weights come from random number generators that all threads share."""


def find_model_source(job_spec: JobSpec, models: Mapping[str, str]) -> str | None:
    """Return the `module:function` in the operator's `models`, or the built-in model, that the job's name selects.

    The name is only a key: no string from the ledger is imported.
    """
    model_name = job_spec.model_name
    return models.get(model_name) or (model_name if model_name in BUILT_IN_MODELS else None)


def build_spec_model(
    job_spec: JobSpec, model_source: str, seed: int, device: torch.device, vocabulary: tuple[str, ...] = ()
) -> TorchModel:
    """Build `model_source` with initial weights from `seed`. Raise UserError if it has other tensors than the job's."""
    mismatch = UserError(f"{model_source} has other tensors than the job's model. Use the proposer's code.")
    if _measure_built_in_model(job_spec, model_source) > job_spec.model_bytes:
        raise mismatch
    schema = job_spec.sample_schema.model_copy(update={"vocabulary": vocabulary})
    with MODEL_BUILD_LOCK:
        torch_model = TorchModel(model_source, schema, device, seed, job_spec)
    layout_digest = compute_digest(torch_model.layout.to_bytes())
    model_bytes = sum(tensor.nbytes for tensor in torch_model.get_weights().values())
    if (layout_digest, model_bytes) != (job_spec.layout_digest, job_spec.model_bytes):
        raise mismatch
    return torch_model


def _measure_built_in_model(job_spec: JobSpec, model_source: str) -> int:
    """Return the bytes of a built-in model's parameters without allocating them, and 0 for any other model."""
    if model_source not in BUILT_IN_MODELS or model_source == "lstm":  # It is at most 43 MB, and slow to measure.
        return 0
    with torch.device("meta"):
        return sum(tensor.nbytes for tensor in BUILT_IN_MODELS[model_source](job_spec.sample_schema).parameters())
