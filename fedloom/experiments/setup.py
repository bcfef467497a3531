"""Building an experiment from a job: the clients' samples, the organisations' test sets and the initial model."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from fedloom.aggregation.secure.grouping import TensorGrouping
from fedloom.common.errors import UserError
from fedloom.data.partitioned_dataset import PartitionedDataset, load_partitioned_dataset
from fedloom.data.partitioning import assign_by_class_distribution
from fedloom.data.samples import Samples, SampleSchema
from fedloom.experiments.attacks import create_adversary
from fedloom.job import Job
from fedloom.job.client_sampling import derive_seed
from fedloom.tensors import weights
from fedloom.tensors.weights import Array, Weights
from fedloom.training import devices
from fedloom.training.adversary import Adversary
from fedloom.training.dp.budgets import require_opacus
from fedloom.training.dp.model_probe import require_private_model
from fedloom.training.torch_model import TorchModel

ORGANISATIONS = ("Org1", "Org2", "Org3")


@dataclass(frozen=True)
class Experiment:
    """A job with its data loaded and partitioned among three organisations, and its model built."""

    job: Job
    schema: SampleSchema
    clients: list[Samples]
    """Each client's training samples."""
    client_indices: dict[str, list[int]]
    """Each organisation's clients."""
    test: Samples
    held_out: dict[str, Array]
    """Each organisation's rows of `test`: those from its clients' own files, or else with its class distribution."""
    torch_model: TorchModel
    initial_weights: Weights
    adversary: Adversary | None
    """Set if the job has an `[attack]` table."""

    @cached_property
    def client_organisations(self) -> dict[int, str]:
        """The organisation of each client, by client index."""
        return {index: name for name, indices in self.client_indices.items() for index in indices}

    @property
    def update_bytes(self) -> int:
        """The size of one update's 16-bit values."""
        names = self.torch_model.layout.averaged
        return sum(2 * weights.flatten_tensor(self.initial_weights[name]).size for name in names)

    def compute_inputs_digest(self) -> str:
        """Return the SHA-256 of the initial weights and all samples, which must match for a job to resume."""
        hasher = hashlib.sha256(weights.to_bytes(self.initial_weights))
        for samples in (*self.clients, self.test):
            hasher.update(samples.to_bytes())
        return hasher.hexdigest()


def set_up_experiment(job: Job) -> Experiment:
    """Load the job's data and build its model. Raise `UserError` if they do not match each other or the job."""
    device = devices.select_device(job.device)
    with devices.seed_generators(derive_seed(job, "data"), devices.select_device("cpu")):
        dataset = load_partitioned_dataset(job)
    if adversary := create_adversary(job.attack) if job.attack else None:
        adversary.check_schema(dataset.schema)

    groups = np.array_split(np.arange(len(dataset.clients)), len(ORGANISATIONS))
    client_indices = {name: group.tolist() for name, group in zip(ORGANISATIONS, groups, strict=True)}
    test_organisations = _assign_test_samples(dataset, np.repeat(np.arange(len(groups)), list(map(len, groups))))
    held_out = {name: np.flatnonzero(test_organisations == index) for index, name in enumerate(ORGANISATIONS)}

    torch_model = TorchModel(job.model.name, dataset.schema, device, derive_seed(job, "model"), job.model)
    if job.privacy.budget:
        require_opacus()
        require_private_model(torch_model)
    if job.model.start:
        initial_weights = torch_model.parse_checkpoint(read_checkpoint(job.model.start), job.model.start)
    else:
        initial_weights = torch_model.get_weights()
    if job.privacy.secret_shared:
        TensorGrouping(torch_model.layout, initial_weights).check_model_size(job.clients_per_round)
    return Experiment(
        job,
        dataset.schema,
        dataset.clients,
        client_indices,
        dataset.test,
        held_out,
        torch_model,
        initial_weights,
        adversary,
    )


def read_checkpoint(path: str) -> bytes:
    """Return the content of the file that `model.start` names."""
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UserError(f"model.start: cannot read {path}: {error.strerror}. Check the path.") from error


def _assign_test_samples(dataset: PartitionedDataset, client_organisations: Array) -> Array:
    """Return the organisation index of each test sample, given that of each client."""
    if dataset.test_origins is not None:
        test_organisations: Array = client_organisations[dataset.test_origins]
        return test_organisations

    def get_classes(samples: Samples) -> Array:
        return np.zeros(len(samples), np.int64) if dataset.schema.is_regression else samples.labels

    class_counts = np.zeros((len(ORGANISATIONS), dataset.schema.class_count), np.int64)
    for organisation_index, samples in zip(client_organisations, dataset.clients, strict=True):
        class_counts[organisation_index] += np.bincount(get_classes(samples), minlength=dataset.schema.class_count)
    return assign_by_class_distribution(get_classes(dataset.test), class_counts)
