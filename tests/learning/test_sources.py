"""The kinds of data source that a member's configuration can specify."""

from types import SimpleNamespace

import numpy as np
import pytest

import fedloom
from fedloom import UserError
from fedloom.data.job_schema import build_schema
from fedloom.data.samples import Samples, SampleSchema
from fedloom.data.sources import read_held_out, read_source
from fedloom.job import DataSettings
from fedloom.service.config import NodeConfig, load_config
from tests.learning.factories import encode_image, simulate_tiny_job, write_file, write_price_table

IMAGE_SCHEMA = SampleSchema(shape=(3, 8, 8), dtype="uint8", class_count=2, class_names=("light", "dark"))


def parse_source(directory, value):
    path = write_file(directory / "node.toml", f'store = "x:1"\n[[nodes]]\nidentity = "me"\ndatasets.d = {value}')
    return load_config(NodeConfig, path).nodes[0].datasets["d"]


def write_class_images(directory, count=10):
    for index in range(count):
        write_file(directory / f"Dark/{index}.png", encode_image(index))
        write_file(directory / f"light/2024/{index}.JPG", encode_image(255 - index, (30, 20), image_format="JPEG"))
    write_file(directory / "Dark/._0.png", "what macOS leaves behind")
    write_file(directory / "Dark/Thumbs.db", "and Windows")


def test_a_node_and_its_aggregator_share_one_file_with_no_row_in_common(tmp_path):
    schema = build_schema(DataSettings(**write_price_table(tmp_path / "t.csv", 50)))
    keys = f'path = "t.csv", allowed_columns = {list(schema.table.used_columns)}'
    all_samples, _ = read_source(parse_source(tmp_path, f"{{ {keys} }}"), schema)
    split_source = parse_source(tmp_path, f"{{ {keys}, hold_out = 0.2 }}")
    train, test = read_source(split_source, schema)[0], read_held_out(split_source, schema)
    assert len(test) == 10 and sorted([*train.labels, *test.labels]) == sorted(all_samples.labels)


def test_images_are_resized_and_labelled_by_the_schema(tmp_path):
    write_class_images(tmp_path / "scans", 2)
    samples, _ = read_source(parse_source(tmp_path, '"scans"'), IMAGE_SCHEMA)
    assert samples.inputs.shape == (4, 3, 8, 8)
    assert samples.labels.tolist() == (samples.inputs[:, 0, 0, 0] < 128).tolist() == [1, 1, 0, 0]
    write_file(tmp_path / "scans/grey/0.png", encode_image(128))
    with pytest.raises(UserError, match="grey is none of the classes light, dark"):
        read_source(parse_source(tmp_path, '"scans"'), IMAGE_SCHEMA)


def test_an_image_shape_that_would_exhaust_memory_is_refused(tmp_path, monkeypatch):
    write_class_images(tmp_path / "scans", 20)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=10**9))
    schema = IMAGE_SCHEMA.model_copy(update={"shape": (3, 2300, 2300)})
    with pytest.raises(UserError, match=r"40 images of shape \[3, 2300, 2300\] need 0\.6 GB.*smaller data\.shape"):
        read_source(parse_source(tmp_path, '"scans"'), schema)


def test_a_function_is_imported_from_the_directory_of_the_configuration(working_directory):
    code = "def load():\n    return [([1.0], 0), ([2.0], 1), ([3.0], 1)], [([4.0], 0)]"
    write_file(working_directory / "site/ward.py", code)
    schema = SampleSchema(shape=(1,), dtype="float32", class_count=2)
    source = parse_source(working_directory / "site", '"ward:load"')
    assert (len(read_source(source, schema)[0]), read_held_out(source, schema).inputs.tolist()) == (3, [[4.0]])


def test_samples_that_do_not_fit_the_job_are_refused(tmp_path):
    write_file(tmp_path / "s.safetensors", Samples(np.zeros((2, 3, 8, 8), np.uint8), np.array([0, 2])).to_bytes())
    with pytest.raises(UserError, match=r"s\.safetensors does not fit the job: a label is outside 0 to 1"):
        read_source(parse_source(tmp_path, '"s.safetensors"'), IMAGE_SCHEMA)


@pytest.mark.parametrize("splits", [["."], ["train", "val"]])
def test_a_job_trains_on_an_image_directory(splits, tmp_path):
    for split in splits:
        write_class_images(tmp_path / "scans" / split)
    data = {"dataset": "images", "path": str(tmp_path / "scans"), "clients": 2}
    result = simulate_tiny_job(tmp_path / "out", data=data, model__name="cnn", train__epochs=5)
    assert (result.classes, result.rounds[-1].accuracy) == (["Dark", "light"], 1)
    rows = fedloom.predict(tmp_path / "out/exported.safetensors", tmp_path / "scans" / splits[0])
    assert len(rows) == 20 and all(f"/{row['prediction']}/" in row["file"] for row in rows)
