import functools
import gzip
import hashlib
import http.server
import pickle
import shutil
import struct
import threading
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from torchvision.datasets import CIFAR10, MNIST

from fedloom import UserError
from fedloom.data import tiny_imagenet
from fedloom.data.datasets import open_dataset
from fedloom.job import DataSettings
from tests.learning.factories import encode_image, write_file

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 3, 32, 32), np.uint8)
LABELS = [3, 1, 4, 1, 5, 9]


def compute_md5(content):
    return hashlib.md5(content).hexdigest()


def load_splits(dataset, path=None):
    return [split.load_samples() for split in open_dataset(DataSettings(dataset=dataset, path=path and str(path)))]


def write_idx_files(directory, zipped):
    images = struct.pack(">4I", 0x803, 6, 28, 28) + PIXELS[:, 0, :28, :28].tobytes()
    labels = struct.pack(">2I", 0x801, 6) + bytes(LABELS)
    return [
        write_file(directory / f"{split}-{name}-ubyte{'.gz' * zipped}", gzip.compress(content) if zipped else content)
        for split in ("train", "t10k")
        for name, content in (("images-idx3", images), ("labels-idx1", labels))
    ]


def write_tiny_imagenet(root):
    for name, shade in (("n02", 200), ("n01", 20)):
        write_file(root / f"train/{name}/images/{name}_0.JPEG", encode_image(shade, (64, 64), image_format="JPEG"))
    write_file(root / "val/images/val_0.JPEG", encode_image(200, (64, 64), "L", "JPEG"))
    write_file(root / "val/val_annotations.txt", "val_0.JPEG\tn02\t0\t0\t9\t9\n")


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """The URL of a loopback HTTP server for the directory `served`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{httpd.server_port}/"
        httpd.shutdown()


@pytest.mark.parametrize(("subdirectory", "zipped"), [(".", True), ("FashionMNIST/raw", False)])
def test_idx_files_are_read(subdirectory, zipped, tmp_path):
    write_idx_files(tmp_path / subdirectory, zipped)
    train, _ = load_splits("fashion-mnist", tmp_path)
    assert (train.inputs == PIXELS[:, :1, :28, :28]).all() and train.labels.tolist() == LABELS


@pytest.mark.parametrize("zipped", [True, False])
def test_a_truncated_idx_file_is_named_in_the_error(zipped, tmp_path):
    damaged = write_idx_files(tmp_path, zipped)[0]
    damaged.write_bytes(damaged.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{damaged.name} is damaged"):
        load_splits("mnist", tmp_path)


def test_parquet_images_are_read_and_an_invalid_one_is_named_in_the_error(tmp_path):
    def write_parquet(name, images):
        columns = {"img": [{"bytes": content, "path": "x"} for content in images], "label": LABELS[: len(images)]}
        pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / f"{name}-00000.parquet")

    write_parquet("train", [encode_image(200), encode_image(10, mode="L")])
    write_parquet("valid", [encode_image(0)])
    train, _ = load_splits("tiny-imagenet", tmp_path)
    assert train.inputs.shape == (2, 3, 8, 8) and train.inputs[0, :, 0, 0].tolist() == [200, 100, 55]
    write_parquet("valid", [encode_image(0), b"not an image"])
    with pytest.raises(UserError, match=r"valid-00000\.parquet: row 1 is not a readable image"):
        load_splits("cifar10", tmp_path)


def test_cifar_batches_are_unpickled_only_with_the_published_checksums(tmp_path, monkeypatch):
    batch = pickle.dumps({"data": PIXELS.reshape(6, -1), "labels": LABELS, "label_names": ["a"]})
    for name in ("data_batch_1", "test_batch", "batches.meta"):
        write_file(tmp_path / "cifar-10-batches-py" / name, batch)
    with pytest.raises(UserError, match="incomplete or damaged"):
        load_splits("cifar10", tmp_path)
    monkeypatch.setattr(CIFAR10, "train_list", [["data_batch_1", compute_md5(batch)]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test_batch", compute_md5(batch)]])
    monkeypatch.setitem(CIFAR10.meta, "md5", compute_md5(batch))
    _, test = load_splits("cifar10", tmp_path / "cifar-10-batches-py")
    assert (test.inputs == PIXELS).all() and test.labels.tolist() == LABELS


def test_mnist_is_downloaded_once(server_url, tmp_path, working_directory, monkeypatch):
    monkeypatch.setattr(MNIST, "mirrors", [server_url])
    with pytest.raises(UserError, match=r"Cannot download mnist .* set data\.path"):
        load_splits("mnist")
    files = write_idx_files(tmp_path / "served", zipped=True)
    monkeypatch.setattr(MNIST, "resources", [(file.name, compute_md5(file.read_bytes())) for file in files])
    assert load_splits("mnist")[0].labels.tolist() == LABELS
    shutil.rmtree(tmp_path / "served")
    assert load_splits("mnist")[1].labels.tolist() == LABELS


def test_tiny_imagenet_is_downloaded_and_read_in_its_own_layout(server_url, tmp_path, working_directory, monkeypatch):
    write_tiny_imagenet(tmp_path / "tiny-imagenet-200")
    archive = shutil.make_archive(tmp_path / "served/tiny", "zip", tmp_path, "tiny-imagenet-200")
    monkeypatch.setattr(tiny_imagenet, "URL", server_url + "tiny.zip")
    with pytest.raises(UserError, match="Cannot download tiny-imagenet"):
        load_splits("tiny-imagenet")
    monkeypatch.setattr(tiny_imagenet, "MD5", compute_md5(Path(archive).read_bytes()))
    train, test = load_splits("tiny-imagenet")
    assert (train.labels.tolist(), test.labels.tolist(), test.inputs.shape) == ([0, 1], [1], (1, 3, 64, 64))
    assert train.inputs[0, 0].mean() < 100 < train.inputs[1, 0].mean()


@pytest.mark.parametrize(
    ("dataset", "sizes", "shape"),
    [("mnist", [60_000, 10_000], (1, 28, 28)), ("tiny-imagenet", [10_000, 2_000], (3, 64, 64))],
)
def test_the_real_files_are_read(dataset, sizes, shape, real_data):
    splits = open_dataset(DataSettings(dataset=dataset, path=str(real_data / dataset)))
    assert list(map(len, splits)) == sizes and splits[0].load_samples(np.arange(200)).inputs.shape == (200, *shape)
