"""`fedloom predict`: running an exported model on new samples."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.common.errors import UserError
from fedloom.data import image_decoder, image_directory
from fedloom.data.samples import SampleSchema
from fedloom.data.sources import read_tensors
from fedloom.data.table_encoder import TableEncoder
from fedloom.data.tokenisation import END_TOKEN, RESERVED_WORDS
from fedloom.job import is_function_reference
from fedloom.tensors.weights import Array, MalformedError, Weights
from fedloom.training import devices, model_export
from fedloom.training.models import BUILT_IN_MODELS
from fedloom.training.torch_model import TorchModel

_MAX_PROBABILITY_COLUMNS = 20

PredictionRow = dict[str, Any]


def predict(
    exported: str | PathLike[str], samples: str | PathLike[str], *, model: str | None = None
) -> list[PredictionRow]:
    """Run the model in the file `exported` on `samples`, and return one row for each sample.

    `samples` is the path of a table, an image, a directory of images, a text file with one prompt per line, or a
    safetensors file. `model` is the `module:function` of a model that is not built in. No name in the exported file is
    imported.
    """
    metadata, path = model_export.read_metadata(Path(exported)), Path(samples)
    if not (is_function_reference(model) if model else metadata.model_name in BUILT_IN_MODELS):
        raise UserError(
            f"{exported} has the model {metadata.model_name!r}. Specify its code with --model module:function."
        )
    schema = metadata.sample_schema.model_copy(update={"vocabulary": metadata.vocabulary})
    torch_model = TorchModel(model or metadata.model_name, schema, devices.select_device("auto"), seed=0)
    try:
        weights = torch_model.parse_weights(Path(exported).read_bytes())
    except MalformedError as error:
        raise UserError(
            f"{exported} is not a file of {torch_model.source}: {error}. Use the job's own code."
        ) from error
    if schema.vocabulary_size:
        return _predict_next_words(torch_model, weights, path)
    id_column, sample_ids, inputs = _read_inputs(path, schema)
    if mismatch := schema.find_mismatch(inputs, None):
        raise UserError(f"{path} does not fit the model: {mismatch}. Use samples in the format of its training data.")
    return [
        {id_column: sample_id, **row}
        for sample_id, row in zip(sample_ids, _predict_rows(torch_model, weights, inputs), strict=True)
    ]


def _read_inputs(path: Path, schema: SampleSchema) -> tuple[str, Sequence[object], Array]:
    """Return the name of the identifier column, each sample's identifier, and the inputs."""
    if path.suffix == ".safetensors":
        (inputs,) = read_tensors(path, "inputs")
        return "sample", range(len(np.atleast_1d(inputs))), inputs
    if schema.table:
        encoder = TableEncoder(path, schema.table, labelled=False)
        return "row", encoder.raw_table.line_numbers, encoder.encode_inputs()
    if not image_decoder.is_image_schema(schema):
        raise UserError("This model takes neither a table nor images. Specify a .safetensors file of `inputs`.")
    if not (files := image_directory.list_images(path) if path.is_dir() else [path]):
        raise UserError(f"{path} contains no images. Specify a directory that does.")
    return "file", list(map(str, files)), image_decoder.decode_files(files, schema.shape)


def _predict_rows(model: TorchModel, weights: Weights, inputs: Array) -> list[PredictionRow]:
    if model.schema.is_regression:
        return [{"prediction": float(f"{value:.7g}")} for value in model.predict_values(weights, inputs)]
    names = model.schema.class_labels
    probabilities = model.predict_scores(weights, inputs)[:, : len(names)].softmax(dim=1).double().numpy().round(6)
    class_columns = [f"p({name})" for name in names] if len(names) <= _MAX_PROBABILITY_COLUMNS else []
    keys, class_indices = ("prediction", "probability", *class_columns), probabilities.argmax(axis=1).tolist()
    probability_rows = np.column_stack([probabilities.max(axis=1), probabilities[:, : len(class_columns)]]).tolist()
    return [
        dict(zip(keys, (names[class_index], *row), strict=True))
        for class_index, row in zip(class_indices, probability_rows, strict=True)
    ]


def _predict_next_words(model: TorchModel, weights: Weights, path: Path) -> list[PredictionRow]:
    schema, rows = model.schema, []
    if len(schema.vocabulary) != schema.vocabulary_size:
        raise UserError("This file has no vocabulary. Use the one that `fedloom simulate` or `fedloom run` exported.")
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path} ({error}). Specify a UTF-8 file with one prompt per line.") from error
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            prompt = np.array([[END_TOKEN, *schema.encode_text(line)][-schema.shape[0] :]])
            scores = model.predict_scores(weights, prompt)[0, -1, len(RESERVED_WORDS) : schema.vocabulary_size]
            probability, word_index = scores.softmax(dim=0).max(dim=0)
            word = schema.vocabulary[len(RESERVED_WORDS) + int(word_index)]
            rows.append({"line": line_number, "prediction": word, "probability": round(probability.item(), 6)})
    return rows
