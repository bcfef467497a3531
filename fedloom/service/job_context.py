"""Joining a job from the ledger with the operator's local configuration."""

from dataclasses import dataclass
from functools import cached_property

from fedloom.common.errors import UserError
from fedloom.job import BaseJob
from fedloom.ledger.records import JobRecord
from fedloom.protocol.job_spec import JobSpec
from fedloom.protocol.spec_model import build_spec_model, find_model_source
from fedloom.service.config import ServiceConfig
from fedloom.tensors import weights
from fedloom.tensors.weights import BytesLike, Weights
from fedloom.training import devices
from fedloom.training.adversary import Adversary
from fedloom.training.torch_model import TorchModel


@dataclass(frozen=True)
class JobContext:
    """What a node or an aggregator knows about a started job, and what stays constant while the job runs."""

    record: JobRecord
    """The job's ledger record. Read only its proposal, members and participants: the other fields become stale."""
    job_spec: JobSpec
    """The proposal's settings: dataset and model names, sample schema and size limits."""
    job: BaseJob
    """The settings for training and aggregation, in the form that a simulation also uses."""
    torch_model: TorchModel
    """The model, built from the operator's own code."""
    adversary: Adversary | None
    """The attack that an experiment injected; None in production."""

    @cached_property
    def client_organisations(self) -> dict[int, str]:
        """The organisation of each client, by client index."""
        return {participant.client_index: participant.organisation for participant in self.record.participants}

    def read_model(self, content: BytesLike) -> Weights:
        """Parse a model file. Raise UserError if its tensors do not match `torch_model`."""
        try:
            return self.torch_model.parse_weights(content)
        except weights.MalformedError as error:
            raise UserError(
                f"The job's model file does not match the locally built model: {error}. Check `models`."
            ) from error


def create_job_context(record: JobRecord, config: ServiceConfig, adversary: Adversary | None) -> JobContext:
    """Parse the proposal in `record`, and build the model that it names."""
    job_spec = JobSpec.from_proposal(record.proposal)
    job = job_spec.to_job(config.attack)
    return JobContext(record, job_spec, job, build_torch_model(job_spec, config, record.proposal.job_name), adversary)


def build_torch_model(job_spec: JobSpec, config: ServiceConfig, job_name: str) -> TorchModel:
    """Build the model that `job_spec` names on the configured device, and check its layout and size."""
    model_source = get_model_source(job_spec, config, job_name)
    return build_spec_model(job_spec, model_source, 0, devices.select_device(config.device), config.vocabulary)


def get_model_source(job_spec: JobSpec, config: ServiceConfig, job_name: str) -> str:
    """Return the operator's code for the job's model. Raise UserError if `config` has none."""
    if model_source := find_model_source(job_spec, config.models):
        return model_source
    raise UserError(f"Job {job_name} trains the model {job_spec.model_name!r}. Add it under `models`.")
