"""Image datasets in Hugging Face's Parquet layout: each row has an encoded image and an integer label."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedloom.common.errors import UserError
from fedloom.data import image_decoder
from fedloom.tensors.weights import Array


def find_split_files(directory: Path) -> tuple[list[Path], list[Path]] | None:
    """Return the training and test files in `directory` or in one subdirectory, or None if either is missing."""
    files = sorted(directory.glob("*.parquet")) or sorted(directory.glob("*/*.parquet"))
    train, test, validation = (
        [file for file in files if file.name.lower().startswith(prefix)] for prefix in ("train", "test", "val")
    )
    if len({file.parent for file in train}) > 1:
        raise UserError(f"data.path: several directories in {directory} have training files. Specify one of them.")
    return (train, test or validation) if train and (test or validation) else None


def read_images(files: list[Path], channels: int) -> tuple[Array, Callable[[Array], Array]]:
    """Return the labels in `files`, and a function that decodes the images of the given row indices."""
    import pyarrow
    import pyarrow.parquet

    location = f"{files[0]}{' and the files beside it' if files[1:] else ''}"
    try:
        table = pyarrow.concat_tables(pyarrow.parquet.ParquetFile(file).read() for file in files)
        columns = {name.lower(): table[name] for name in table.column_names}
        fields = next(columns[name] for name in ("image", "img") if name in columns).flatten()
        encoded = next(field for field in fields if "binary" in str(field.type))
        if columns["label"].null_count:
            raise ValueError("a label is empty")
        labels = columns["label"].cast(pyarrow.int64()).to_numpy()
    except (KeyError, StopIteration) as error:
        raise UserError(f"{location}: the columns must be label and either image or img, with bytes.") from error
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {location} ({error}). Download the dataset again.") from error

    def decode_rows(rows: Array) -> Array:
        pixels = []
        for row in rows.tolist():
            pixels.append(
                image_decoder.decode_image(io.BytesIO(encoded[row].as_py()), f"{location}: row {row}", channels)
            )
            if pixels[-1].shape != pixels[0].shape:
                raise UserError(f"{location}: the image in row {row} has a different size. Resize all to one size.")
        return np.stack(pixels)

    return labels, decode_rows
