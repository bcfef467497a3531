"""Image datasets stored as a directory with one subdirectory per class."""

from collections.abc import Sequence
from pathlib import Path

from fedloom.common.errors import UserError
from fedloom.job.table import normalise_text

LabelledFiles = list[tuple[Path, int]]
"""Image paths, each with its class index."""

_IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def find_split_directories(directory: Path) -> list[Path]:
    """Return the training and test subdirectories of `directory` if it has both, or else `directory` alone."""
    children_by_name = {child.name.lower(): child for child in _list_subdirectories(directory)}
    test = next(
        (children_by_name[name] for name in ("test", "val", "valid", "validation") if name in children_by_name), None
    )
    return [children_by_name["train"], test] if "train" in children_by_name and test else [directory]


def find_class_names(directories: Sequence[Path]) -> tuple[str, ...]:
    """Return the sorted names of the class subdirectories in `directories`. At least two are required."""
    names = {
        normalise_text(child.name): child.name
        for directory in directories
        for split in find_split_directories(directory)
        for child in _list_subdirectories(split)
    }
    if len(names) < 2:
        raise UserError(
            f"{directories[0]} has fewer than two subdirectories. Put the images of each class in their own."
        )
    return tuple(names[key] for key in sorted(names))


def list_labelled_images(directory: Path, classes: Sequence[str]) -> LabelledFiles:
    """List the images in the subdirectories of `directory`, each with its subdirectory's index in `classes`."""
    index_by_name, labelled_files = {normalise_text(name): index for index, name in enumerate(classes)}, []
    for child in _list_subdirectories(directory):
        if normalise_text(child.name) not in index_by_name:
            raise UserError(f"{child} is none of the classes {', '.join(classes):.200}. Rename or move the directory.")
        labelled_files += [(file, index_by_name[normalise_text(child.name)]) for file in list_images(child)]
    if not labelled_files:
        raise UserError(f"{directory} has no images in subdirectories. Create one subdirectory per class.")
    return labelled_files


def list_images(directory: Path) -> list[Path]:
    """List the image files under `directory`, recursively and sorted, excluding hidden files."""
    files = (file for file in directory.rglob("*") if file.suffix.lower() in _IMAGE_SUFFIXES and file.is_file())
    return sorted(file for file in files if not any(map(_is_hidden, file.relative_to(directory).parts)))


def _list_subdirectories(directory: Path) -> list[Path]:
    try:
        return sorted(child for child in directory.iterdir() if child.is_dir() and not _is_hidden(child.name))
    except OSError as error:
        raise UserError(f"Cannot read the directory {directory}: {error.strerror}. Check the path.") from error


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))
