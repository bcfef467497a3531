"""Builds a job spec and an initial model from settings alone, because an admin proposes without any training data."""

from collections.abc import Mapping
from typing import Any

import torch

from fedloom.common.errors import UserError
from fedloom.data.job_schema import build_schema, check_task_settings
from fedloom.job import is_function_reference
from fedloom.job.client_sampling import derive_seed
from fedloom.job.loader import load_job
from fedloom.protocol.job_limits import check_job_limits
from fedloom.protocol.job_spec import JobSpec, get_public_name
from fedloom.protocol.seeded_start import declare_start
from fedloom.protocol.spec_model import MODEL_BUILD_LOCK
from fedloom.tensors import weights
from fedloom.training import devices
from fedloom.training.torch_model import TorchModel

_LOCAL_SETTINGS = ("data.path", "data.files", "attack", "device")


def build_job_spec(
    settings: Mapping[str, Any], models: Mapping[str, str], checkpoint: bytes | None = None
) -> tuple[JobSpec, bytes]:
    """Return the job spec and the serialised initial model, which is `checkpoint` if one is given.

    `settings` is untrusted: no path in it is opened, and only the functions in the operator's `models` (by public name)
    are imported.
    """
    name = _get_section(settings, "model").get("name")
    public_names = {source: public_name for public_name, source in models.items()} | {
        public_name: public_name for public_name in models
    }
    public_name = public_names.get(name) if isinstance(name, str) else None
    if isinstance(name, str) and is_function_reference(name) and not public_name:
        raise UserError(f"model.name: {name!r:.100} is not among this machine's `models`. Add it there, with a name.")
    overrides: dict[str, Any] = dict.fromkeys(_LOCAL_SETTINGS) | (
        {"model.name": models[public_name]} if public_name else {}
    )
    if isinstance(files := _get_section(settings, "data").get("files"), list) and "clients" not in settings["data"]:
        overrides["data.clients"] = len(files) or None
    if checkpoint is not None:
        overrides["model.start"] = "the checkpoint"
    job = load_job(settings, overrides)
    if job.model.start and checkpoint is None:
        raise UserError("model.start names a checkpoint, but none came with the job. Send it, or remove the setting.")
    schema = build_schema(job.data, job.model.is_regression)
    check_task_settings(job, schema)
    with MODEL_BUILD_LOCK, devices.limit_threads(1):
        torch_model = TorchModel(job.model.name, schema, torch.device("cpu"), derive_seed(job, "model"), job.model)
    initial_weights = (
        torch_model.get_weights() if checkpoint is None else torch_model.parse_checkpoint(checkpoint, "the checkpoint")
    )
    job_spec = JobSpec.from_job(
        job, schema, torch_model.layout, initial_weights, public_name or get_public_name(job.model.name)
    )
    check_job_limits(job_spec)
    return declare_start(job_spec, job.model.name, initial_weights), weights.to_bytes(initial_weights)


def _get_section(settings: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    return section if isinstance(section := settings.get(name), Mapping) else {}
