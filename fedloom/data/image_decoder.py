"""Decoding image files into uint8 arrays."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
import psutil

from fedloom.common.errors import UserError
from fedloom.data.samples import LazyDataset, SampleSchema
from fedloom.tensors.weights import Array


def decode_image(source: Path | IO[bytes], name: str, channels: int, size: Sequence[int] | None = None) -> Array:
    """Decode `source` into pixels of shape [channels, height, width]. `name` identifies it in an error message.

    If `size` (height, width) is given, an image of another size is scaled and centre-cropped to it.
    """
    from PIL import Image, ImageOps

    try:
        with Image.open(source) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16"):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("RGB" if channels == 3 else "L")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{name} is not a readable image. Replace or remove it.") from error
    if size and image.size != (size[1], size[0]):
        image = ImageOps.fit(image, (size[1], size[0]))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def build_lazy_dataset(labelled_files: Sequence[tuple[Path, int]], shape: Sequence[int]) -> LazyDataset:
    """Build a dataset that decodes each of `labelled_files` to `shape` when its row is loaded."""
    labels = np.array([label for _, label in labelled_files], np.int64)
    return LazyDataset(
        labels,
        lambda rows: decode_files([labelled_files[row][0] for row in rows], shape),
        lambda rows: np.array([hashlib.sha256(labelled_files[row][0].read_bytes()).digest() for row in rows], "S32"),
    )


def decode_files(files: Sequence[Path], shape: Sequence[int]) -> Array:
    """Decode `files` into one array of shape [len(files), *shape].

    Raise `UserError` if that needs more than half of the machine's memory: a job's proposer chooses `shape`.
    """
    byte_count, memory_bytes = len(files) * math.prod(shape), psutil.virtual_memory().total
    if byte_count > memory_bytes / 2:
        raise UserError(
            f"{len(files):,} images of shape {list(shape)} need {byte_count / 1e9:,.1f} GB, more than half of this "
            f"machine's {memory_bytes / 1e9:,.1f} GB of memory. Use a smaller data.shape, or fewer images."
        )
    pixels = np.empty((len(files), *shape), np.uint8)
    for index, file in enumerate(files):
        pixels[index] = decode_image(file, str(file), shape[0], shape[1:])
    return pixels


def infer_image_shape(file: Path) -> tuple[int, ...]:
    """Return the shape [channels, height, width] of `file`, with one channel if it is greyscale and three if not."""
    pixels = decode_image(file, str(file), 3)
    return (1 if (pixels == pixels[0]).all() else 3, *pixels.shape[1:])


def is_image_schema(schema: SampleSchema) -> bool:
    """Return True if `schema` describes image classification: uint8 inputs with one or three channels."""
    return schema.dtype == "uint8" and len(schema.shape) == 3 and schema.shape[0] in (1, 3) and schema.class_count > 1
