"""Tiny-ImageNet in Stanford's layout. A class's index is its position among the sorted WordNet ids."""

from pathlib import Path

from fedloom.common.errors import UserError
from fedloom.common.files import PRIVATE_FILE_MODE, restrict_permissions
from fedloom.data.image_directory import LabelledFiles
from fedloom.data.torchvision_files import lock_download

SHAPE = (3, 64, 64)
URL = "https://cs231n.stanford.edu/tiny-imagenet-200.zip"
MD5 = "90528d7ca1a48142e341f4ef8d21d0de"
_DIRECTORY_NAME, _ANNOTATIONS_FILE = "tiny-imagenet-200", "val/val_annotations.txt"


def find_images(directory: Path) -> tuple[LabelledFiles, LabelledFiles] | None:
    """List the training and validation images in `directory`, or return None if it does not have this layout.

    The validation set replaces the test set, which has no labels.
    """
    root = next(
        (root for root in (directory, directory / _DIRECTORY_NAME) if (root / _ANNOTATIONS_FILE).is_file()), None
    )
    if root is None:
        return None
    index_by_class = {
        class_directory.name: index for index, class_directory in enumerate(sorted(root.glob("train/n*")))
    }
    train = [
        (file, index)
        for name, index in index_by_class.items()
        for file in sorted((root / "train" / name).rglob("*.JPEG"))
    ]
    try:
        annotations = [line.split() for line in (root / _ANNOTATIONS_FILE).read_text().splitlines() if line.strip()]
        return train, [(root / "val/images" / fields[0], index_by_class[fields[1]]) for fields in annotations]
    except (LookupError, ValueError) as error:
        raise UserError(
            f"{root / _ANNOTATIONS_FILE} does not match {root / 'train'}. Unpack the dataset again."
        ) from error


def download_dataset(root: Path) -> Path:
    """Download and extract the archive under `root` if that has not been done, and return its directory."""
    with lock_download("tiny-imagenet", root):
        if not (root / _DIRECTORY_NAME).is_dir():
            from torchvision.datasets.utils import download_and_extract_archive

            download_and_extract_archive(URL, root, staging_directory := root / ".unpacking", md5=MD5)
            restrict_permissions(staging_directory)
            (root / Path(URL).name).chmod(PRIVATE_FILE_MODE)
            (staging_directory / _DIRECTORY_NAME).rename(root / _DIRECTORY_NAME)
            staging_directory.rmdir()
    return root / _DIRECTORY_NAME
