"""All jobs together receive at most `max_alpha` of a node's rows, and an unlabelled pool receives no label."""

from pathlib import Path

import numpy as np
import pytest

from fedloom.ledger.profile import Profile
from fedloom.ledger.store.blob_store import POOL, BlobKey
from fedloom.tensors import weights
from scripts.drills.cluster import create_cluster
from tests.learning.conftest import working_directory  # noqa: F401
from tests.learning.factories import encode_image, write_file
from tests.services.manual_node import connect_node
from tests.trust.patients import (
    BINARY,
    COLUMNS,
    build_job,
    configure_node,
    generate_rows,
    open_node_dataset,
    write_source,
)

POOL_SETTINGS = {"alpha": 0.05, "difficulty": 0}


def decode_chol(inputs, low=100, high=400):
    """Return the `chol` values in the encoded column `inputs`, each of which identifies a row."""
    return set(np.round((low + high) / 2 + inputs.astype(float) * (high - low) / 2, 1))


def select_rows(source, secret=b"key"):
    dataset = open_node_dataset(source, build_job(pool=POOL_SETTINGS))
    return decode_chol(dataset.select_contribution(secret).inputs[:, 2])


@pytest.mark.parametrize(("hold_out", "expected_count"), [({}, 7), ({"hold_out": 0.2}, 6)])
def test_sixty_jobs_with_different_schemas_receive_the_same_rows(hold_out, expected_count, tmp_path):
    source = write_source(tmp_path) | {"allowed_columns": COLUMNS[1:]} | hold_out
    rng, received = np.random.default_rng(0), set()
    for index in range(60):
        low, high = int(rng.integers(0, 150)), int(rng.integers(300, 999))
        other_features = [("age", {"range": [0, 100 + index]}), ("hiv", {"categories": [1, 0, 2 + index]})]
        features = {"CHOL": {"range": [low, high]}} | dict(other_features[: index % 3])
        label = "hiv" if index % 6 == 0 else "outcome"
        job = build_job(features, label, seed=index, pool=POOL_SETTINGS | {"labels": index % 2 == 0})
        contribution = open_node_dataset(source, job).select_contribution(b"key")
        received |= decode_chol(contribution.inputs[:, 0], low, high)

    assert len(received) == expected_count


def test_the_ranking_survives_sorting_and_new_allowed_columns_and_needs_the_nodes_key(tmp_path):
    rows = select_rows(source := write_source(tmp_path))

    assert select_rows(source | {"allowed_columns": COLUMNS}) == rows != select_rows(source, b"another key")
    assert select_rows(write_source(tmp_path, generate_rows()[::-1])) == rows


def test_jobs_with_different_image_shapes_receive_the_same_images(tmp_path):
    for index in range(40):
        write_file(tmp_path / f"{'ab'[index % 2]}/{index}.png", encode_image(5 * index))
    received = set()
    for side in range(2, 10):
        data = {"dataset": "images", "name": "ward", "shape": [3, side, side], "classes": ["b", "a"]}
        dataset = open_node_dataset(tmp_path, {"data": data, "model": {"name": "linear"}, "pool": {"alpha": 0.1}})
        received |= set(dataset.select_contribution(b"key").inputs[:, 0, 0, 0].tolist())

    assert len(received) == 4


def test_a_random_function_gives_the_same_rows_to_jobs_of_any_dtype(working_directory):  # noqa: F811
    Path("ward.py").write_text(
        "import torch\nfrom torch.utils.data import TensorDataset\n"
        "def load():\n"
        "    return TensorDataset(torch.arange(40.0)[:, None] + torch.rand(40, 1) / 2, torch.arange(40) % 2)\n"
    )
    received = set()
    for dtype in ("float16", "float32", "float64"):
        data = {"dataset": "ward:load", "name": "ward", "shape": [1], "classes": ["a", "b"], "dtype": dtype}
        dataset = open_node_dataset("ward:load", {"data": data, "model": {"name": "linear"}, "pool": {"alpha": 0.1}})
        received |= set(dataset.select_contribution(b"key").inputs[:, 0].astype(int).tolist())

    assert len(received) == 4


@pytest.mark.parametrize(
    ("keys", "feature", "labels", "is_refused"),
    [
        ({}, "Outcome ", False, True),
        ({}, "outcome", True, False),
        ({}, "hiv", False, False),
        ({"allowed_columns": ["outcome", "hiv", "age", "chol"]}, "outcome", False, True),
        ({"label_columns": ["HIV", "outcome"]}, "hiv", False, True),
    ],
)
def test_an_unlabelled_pool_gets_nothing_if_the_label_is_a_feature(keys, feature, labels, is_refused, tmp_path):
    source = write_source(tmp_path) | {"allowed_columns": COLUMNS[1:]} | keys
    job = build_job({feature: BINARY}, {"column": "age", "thresholds": [50]}, pool=POOL_SETTINGS | {"labels": labels})
    dataset = open_node_dataset(source, job, max_alpha=0.05)

    assert bool(dataset.find_pool_refusal(dataset.select_contribution(b"key"))) == is_refused


def test_a_node_on_a_ledger_gives_its_lowest_raw_rows_and_never_its_label(network, tmp_path):
    source, job = write_source(tmp_path), build_job(rounds=100_000, pool=POOL_SETTINGS)
    job["data"]["path"] = source["path"]
    with create_cluster(network, job, tmp_path / "cluster") as cluster:
        identity = configure_node(cluster, "Org1", source, max_alpha=0.05)
        configure_node(cluster, "Org2", source | {"label_columns": ["chol"]}, max_alpha=0.05)
        configure_node(cluster, "Org3", source)
        cluster.start_services()
        cluster.propose_job()
        pool_key = BlobKey(cluster.job_name, POOL, cluster.wait_for_final_round(0).result.pool_digest)
        pool = weights.from_bytes(cluster.call_with_retry(connect_node(cluster, 0)[1].get_blob, pool_key, 1 << 20))
        offers = cluster.wait_until(lambda: (record := cluster.ledger.get_pool()).sealed and record.offers)
        cluster.cancel_job()

    assert decode_chol(pool["inputs"][:, 2]) == select_rows(source, Profile.load(Path(identity)).key)
    refusal = next(offer.refusal for offer in offers if offer.client_index == 1)
    assert refusal == "label_as_feature"
