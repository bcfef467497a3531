"""MNIST, Fashion-MNIST and CIFAR-10 in the files that torchvision downloads."""

import gzip
import struct
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock

from fedloom.common.errors import UserError
from fedloom.common.files import PRIVATE_FILE_MODE, create_private_directory, restrict_permissions
from fedloom.data.samples import Samples
from fedloom.job import DataSettings
from fedloom.tensors.weights import Array

_TORCHVISION_CLASS_NAMES = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
_CIFAR_DIRECTORY, _CIFAR_ARCHIVE = "cifar-10-batches-py", "cifar-10-python.tar.gz"
_PREFETCHED: dict[Path, Future[bytes]] = {}


def load_dataset(dataset: str, directory: Path) -> tuple[Samples, Samples] | None:
    """Read the training and test sets if `directory` is torchvision's root or contains the files; else return None."""
    if dataset == "cifar10":
        root = directory.resolve().parent if directory.resolve().name == _CIFAR_DIRECTORY else directory
        if (root / _CIFAR_DIRECTORY).is_dir():
            return _load_cifar(root)
        return download_dataset(dataset, root) if (root / _CIFAR_ARCHIVE).is_file() else None
    idx_directory = _find_idx_directory(dataset, directory)
    return (_load_idx_split(idx_directory, "train"), _load_idx_split(idx_directory, "t10k")) if idx_directory else None


def prefetch_training_images(settings: DataSettings) -> None:
    """Start decompressing the job's IDX training images in a thread, to overlap with the caller's import of torch."""
    if settings.path and settings.dataset in ("mnist", "fashion-mnist"):
        idx_directory = _find_idx_directory(settings.dataset, Path(settings.path).expanduser())
        if path := idx_directory and _find_idx_file(idx_directory, "train-images", 3):
            executor = ThreadPoolExecutor(1)
            _PREFETCHED[path] = executor.submit(_read_decompressed, path)
            executor.shutdown(wait=False)


def download_dataset(dataset: str, root: Path) -> tuple[Samples, Samples]:
    """Download the missing files of `dataset` to `root` with torchvision, and read the training and test sets."""
    last_file = (
        _CIFAR_DIRECTORY + "/test_batch"
        if dataset == "cifar10"
        else f"{_TORCHVISION_CLASS_NAMES[dataset]}/raw/t10k-labels-idx1-ubyte"
    )
    with lock_download(dataset, root):
        if not (root / last_file).is_file():
            import torchvision.datasets

            getattr(torchvision.datasets, _TORCHVISION_CLASS_NAMES[dataset])(root, download=True)
            restrict_permissions(root / Path(last_file).parts[0])
            if dataset == "cifar10":
                (root / _CIFAR_ARCHIVE).chmod(PRIVATE_FILE_MODE)
    splits = load_dataset(dataset, root)
    assert splits
    return splits


@contextmanager
def lock_download(dataset: str, root: Path) -> Iterator[None]:
    """Hold an inter-process lock for downloading `dataset` to `root`, and raise a failure as `UserError`."""
    try:
        create_private_directory(root)
        with FileLock(root / f".{dataset}.lock", mode=PRIVATE_FILE_MODE):
            yield
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot download {dataset} into {root.absolute()} ({str(error).splitlines()[0].rstrip(':')}). Connect "
            "to the internet, or set data.path to a directory that contains it."
        ) from error


def _load_cifar(root: Path) -> tuple[Samples, Samples]:
    """Read CIFAR-10. Its batches are pickles, which torchvision loads only if they have the published checksums."""
    from torchvision.datasets import CIFAR10

    try:
        splits = CIFAR10(root, train=True), CIFAR10(root, train=False)
    except RuntimeError as error:
        raise UserError(
            f"{root / _CIFAR_DIRECTORY} is incomplete or damaged. Delete it and download it again."
        ) from error
    train, test = (Samples(split.data.transpose(0, 3, 1, 2), np.array(split.targets, np.int64)) for split in splits)
    return train, test


def _load_idx_split(directory: Path, split_name: str) -> Samples:
    images, labels = _read_idx(directory, f"{split_name}-images", 3), _read_idx(directory, f"{split_name}-labels", 1)
    if len(images) != len(labels):
        raise UserError(
            f"{directory} has {len(images)} {split_name} images but {len(labels)} labels. Download them again."
        )
    return Samples(images[:, None], labels.astype(np.int64))


def _find_idx_directory(dataset: str, directory: Path) -> Path | None:
    candidates = directory / _TORCHVISION_CLASS_NAMES[dataset] / "raw", directory / "raw", directory
    return next((candidate for candidate in candidates if any(candidate.glob("train-images?idx3-ubyte*"))), None)


def _find_idx_file(directory: Path, stem: str, dimensions: int) -> Path | None:
    name = f"{stem}?idx{dimensions}-ubyte"
    return next((path for path in (*directory.glob(name), *directory.glob(f"{name}.gz")) if path.is_file()), None)


def _read_decompressed(path: Path) -> bytes:
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def _read_idx(directory: Path, stem: str, dimensions: int) -> Array:
    if not (path := _find_idx_file(directory, stem, dimensions)):
        raise UserError(f"{directory} lacks {stem}-idx{dimensions}-ubyte. Download the dataset again.")
    try:
        content = _PREFETCHED.pop(path).result() if path in _PREFETCHED else _read_decompressed(path)
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", content)
        if magic != 0x800 + dimensions:
            raise ValueError("it is not an IDX file of bytes")
        return np.frombuffer(content, np.uint8, offset=4 * (dimensions + 1)).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). Download it again.") from error
