"""No update of a node comes from fewer than `min_samples_per_update` of its own samples."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fedloom
from fedloom import UserError
from fedloom.data.samples import Samples, SampleSchema
from fedloom.job import TrainSettings
from fedloom.ledger.store.blob_store import get_updates_namespace
from fedloom.tensors import update, weights
from fedloom.training.batch_minimum import BatchMinimum
from fedloom.training.loop import TrainingHooks, fit
from fedloom.training.torch_model import TorchModel
from scripts.drills.cluster import create_cluster
from tests.trust.patients import (
    build_job,
    configure_node,
    generate_rows,
    open_node_dataset,
    write_source,
)

ROWS = generate_rows()
RARE_CLASS = {"column": "chol", "thresholds": [151]}
"""Only the first row is in class 0."""


def build_weighted_job(class_weights):
    return build_job({"age": {"range": [0, 100]}}, RARE_CLASS, model={"name": "linear", "class_weights": class_weights})


@pytest.mark.parametrize(
    ("rows", "job", "cause"),
    [
        (ROWS, build_job(train={"batch_size": 1, "steps": 1}), "from only 1 sample"),
        (ROWS, build_job(train={"batch_size": 5, "steps": 3}), "from only 15 samples"),
        (ROWS, build_job(train={"batch_size": 1, "learning_rate": 0.5, "weight_decay": 2.0}), "from only 1 sample"),
        (ROWS, build_job(train={"batch_size": 2, "learning_rate": 0.1, "proximal": 9.9}), "from only 4 samples"),
        (ROWS[:15], build_job(), "only 15 distinct samples"),
        (ROWS[:3] * 50, build_job(), "only 3 distinct samples"),
        (ROWS, build_weighted_job([1.0, 0.0]), "only 1 distinct sample"),
        (ROWS, build_weighted_job([1.0, 1e-6]), "class_weights differ"),
    ],
)
def test_a_node_refuses_a_job_whose_update_would_come_from_too_few_samples(rows, job, cause, tmp_path):
    with pytest.raises(UserError, match=f"{cause}.*min_samples_per_update is 16"):
        open_node_dataset(write_source(tmp_path, rows), job)
    assert open_node_dataset(write_source(tmp_path, rows), job, min_samples_per_update=1).batch_minimum is None


@pytest.mark.parametrize(
    ("rows", "job"),
    [
        (ROWS, build_job(train={"batch_size": 8, "momentum": 0.9, "weight_decay": 0.01, "proximal": 0.1})),
        (ROWS, build_job(train={"batch_size": 4, "steps": 4})),
        (ROWS, build_weighted_job([20.0, 1.0])),
        (ROWS, build_job({"age": {"range": [0, 1e30]}})),  # Different patients with equal inputs.
        (ROWS[:16], build_job()),
    ],
)
def test_a_node_accepts_an_ordinary_job(rows, job, tmp_path):
    assert open_node_dataset(write_source(tmp_path, rows), job).batch_minimum.distinct_count == len(rows)


def test_sequences_with_no_word_to_predict_do_not_count(tmp_path):
    inputs = np.arange(80).reshape(20, 4)
    (path := tmp_path / "text.safetensors").write_bytes(Samples(inputs, np.where(inputs < 8, inputs, -100)).to_bytes())
    data = {"dataset": "text", "name": "ward", "vocabulary": 80, "sequence_length": 4}

    with pytest.raises(UserError, match="only 2 distinct samples"):
        open_node_dataset(path, {"data": data, "model": {"name": "lstm"}})


def test_a_simulation_trains_on_clients_of_any_size(tmp_path):
    job = {"rounds": 1, "data": {"clients": 3, "samples_per_client": 2}, "train": {"batch_size": 1, "steps": 1}}

    assert fedloom.simulate(job | {"model": {"name": "linear"}}, tmp_path, workers=1).ending == "rounds"


class BatchRecorder(TrainingHooks):
    def __init__(self):
        self.batches = []

    def transform_batch(self, inputs, targets):
        self.batches.append(inputs[:, 0].tolist())
        return inputs, targets


@settings(max_examples=40)
@given(
    distinct_count=st.integers(16, 40),
    duplicate_count=st.integers(0, 60),
    pool_count=st.integers(0, 200),
    batch_size=st.integers(1, 70),
    steps=st.none() | st.integers(1, 5),
)
def test_every_batch_has_the_minimum_of_distinct_local_samples(
    distinct_count, duplicate_count, pool_count, batch_size, steps
):
    local_ids = np.concatenate([np.arange(distinct_count), np.zeros(duplicate_count)])
    ids = np.concatenate([local_ids, np.full(pool_count, -1)]).astype(np.float32)
    samples = Samples(ids[:, None], np.zeros(len(ids), np.int64))
    model = TorchModel("linear", SampleSchema(shape=(1,), dtype="float32", class_count=2), torch.device("cpu"), 0)
    train, planned, extended = TrainSettings(batch_size=batch_size, steps=steps), BatchRecorder(), BatchRecorder()

    fit(model, model.get_weights(), samples, train, 0, planned)
    fit(model, model.get_weights(), samples, train, 0, extended, BatchMinimum(16, np.arange(len(local_ids)), local_ids))

    for planned_batch, batch in zip(planned.batches, extended.batches, strict=True):
        assert batch[: len(planned_batch)] == planned_batch
        assert len(set(batch) - {-1}) == max(16, len(set(planned_batch) - {-1}))


def read_patient(cluster, organisation, round_number):
    """Return the (age, chol) that a linear model's update shows if it comes from one row: weight ÷ bias."""
    experiment, (client_index,) = cluster.experiment, cluster.client_indices[organisation]
    label = update.make_label(cluster.job_name, round_number, client_index)
    for path in (cluster.get_job_directory(organisation) / get_updates_namespace(round_number)).glob("[!.]*"):
        with suppress(weights.MalformedError):
            layout, content = experiment.torch_model.layout, path.read_bytes()
            changes = update.decode_update(layout, experiment.initial_weights, content, label, 1).changes
    weight, bias = (update.dequantise_tensor(changes[name]) for name in ("fc.weight", "fc.bias"))
    return 50 + 50 * weight[0] / bias[0], 250 + 150 * weight[2] / bias[0]


def is_patient(age, chol):
    return any(abs(age - row[2]) < 0.05 and abs(chol - row[3]) < 0.05 for row in ROWS)


def test_a_proposer_reads_a_patient_only_from_a_node_without_a_minimum(network, tmp_path):
    """With `max_samples = 1`, equal steps cut round 2 to one step, although round 1 passes the node's checks."""
    source = write_source(tmp_path)
    job = build_job(rounds=2, train={"batch_size": 1}, federation={"max_samples": 1})
    job["data"]["path"] = source["path"]
    with create_cluster(network, job, tmp_path / "cluster") as cluster:
        configure_node(cluster, "Org1", source)
        configure_node(cluster, "Org2", source, min_samples_per_update=1)
        cluster.start_services()
        cluster.propose_job()
        cluster.wait_for_final_round(2)

        assert is_patient(*read_patient(cluster, "Org2", 2))
        assert not is_patient(*read_patient(cluster, "Org1", 2))
