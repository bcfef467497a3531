from contextlib import closing
from types import SimpleNamespace

from fedloom.experiments.setup import set_up_experiment
from fedloom.ledger.client import Client
from fedloom.ledger.membership import Membership
from fedloom.ledger.profile import Profile
from fedloom.ledger.store import server
from fedloom.ledger.store.blob_store import MODELS, BlobKey, BlobStore
from fedloom.ledger.store.client import StoreClient
from fedloom.network import ports
from fedloom.tensors import update, weights
from fedloom.training.client import TrainingClient
from tests.learning.factories import make_tiny_job, simulate_tiny_job

FROZEN_MODEL = {"model__name": "tests.learning.zoo:build_frozen"}
TRAINABLE_VALUE_COUNT = 4096 * 10


def test_updates_exclude_frozen_tensors():
    experiment = set_up_experiment(job := make_tiny_job(**FROZEN_MODEL))
    client_update = TrainingClient(job, experiment.torch_model, None).train_round(
        1, 0, experiment.initial_weights, experiment.clients[0], None
    )
    assert (
        len(update.encode_update(experiment.torch_model.layout, client_update, b"")) < 2 * TRAINABLE_VALUE_COUNT + 1000
    )
    assert experiment.torch_model.layout.get_frozen_names(experiment.initial_weights) == {"1.weight", "1.bias"}


def test_a_store_does_not_send_frozen_tensors_again(embedded_network, tmp_path, monkeypatch):
    simulate_tiny_job(tmp_path, **FROZEN_MODEL)
    initial_model = weights.to_bytes(set_up_experiment(make_tiny_job(**FROZEN_MODEL)).initial_weights)
    trained_model = (tmp_path / "model.safetensors").read_bytes()
    blob_store, sent_chunks, omit_unchanged_blocks = BlobStore(tmp_path / "store"), [], server._omit_unchanged_blocks
    _, blob_key = (
        BlobKey("job", MODELS, blob_store.add_blob("job", MODELS, content))
        for content in (initial_model, trained_model)
    )
    monkeypatch.setattr(
        server,
        "_omit_unchanged_blocks",
        lambda *files: sent_chunks.extend(omit_unchanged_blocks(*files)) or sent_chunks,
    )
    profile = Profile.load(embedded_network.identity("Org1", "aggregator", "aggregator"))
    allow_all_policy = SimpleNamespace(authorise_read=lambda _, blob_key: blob_store.find_blob(blob_key))
    with Client(profile) as client, Membership(client) as membership, ports.reserve_block() as free_ports:
        address = f"{ports.HOST}:{free_ports[0]}"
        with (
            server.serve_store(address, profile, blob_store, allow_all_policy, membership),
            closing(StoreClient(profile, "Org1", address)) as store,
        ):
            assert store.get_blob(blob_key, len(trained_model), base=initial_model) == trained_model
            assert 4 * TRAINABLE_VALUE_COUNT <= sum(map(len, sent_chunks)) < len(trained_model) / 4
            assert (
                store.get_blob(blob_key, len(trained_model), base=b"a file that the store never had") == trained_model
            )
