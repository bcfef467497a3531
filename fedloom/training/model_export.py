"""Exporting a trained model as one safetensors file, whose metadata describes how to prepare its inputs."""

import json
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import Field

from fedloom.common.config import Settings, validate_settings
from fedloom.common.errors import UserError
from fedloom.data.samples import SampleSchema
from fedloom.job.fields import Name
from fedloom.tensors import weights

FILE_NAME = "exported.safetensors"
_METADATA_KEY = "fedloom"


class ModelMetadata(Settings):
    """The JSON stored in an exported file's safetensors metadata."""

    format: Literal[1] = 1
    model_name: Name = Field(alias="model")
    model_sha256: str
    """The digest of the same tensors without this metadata, which is the model's digest on the ledger."""
    sample_schema: SampleSchema = Field(alias="samples")
    vocabulary: tuple[str, ...] = ()


def export_model(model_name: str, schema: SampleSchema, content: bytes) -> bytes:
    """Return the model file `content` with metadata added. `model_name` is the model's name on the ledger."""
    metadata = ModelMetadata(
        model_name=model_name,
        model_sha256=weights.compute_digest(content),
        sample_schema=schema,
        vocabulary=schema.vocabulary,
    )
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in weights.from_bytes(content).items()}
    return safetensors.numpy.save(tensors, {_METADATA_KEY: metadata.model_dump_json()})


def read_metadata(path: Path) -> ModelMetadata:
    """Return the metadata of an exported model, without loading its tensors."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            values = json.loads((file.metadata() or {})[_METADATA_KEY])
    except (OSError, safetensors.SafetensorError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({error}). Name a job's {FILE_NAME}.") from error
    except KeyError as error:
        raise UserError(f"{path} does not say how to prepare its inputs. Name the job's {FILE_NAME}.") from error
    return validate_settings(ModelMetadata, values, str(path))
