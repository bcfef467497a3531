"""A node's identity, and its state as a participant in one job."""

import logging

from fedloom.common.errors import UserError
from fedloom.common.retry import retry_call
from fedloom.ledger.client import Client, Watermark
from fedloom.ledger.contract import Contract
from fedloom.ledger.profile import Profile
from fedloom.ledger.store.client import StoreClient, StoreError
from fedloom.service.config import NodeEntry
from fedloom.service.data_limits import NodeDataset
from fedloom.service.job_context import JobContext
from fedloom.service.node_budget import open_node_account

log = logging.getLogger("fedloom")

_STORE_RETRY_SECONDS = 0.5


class NodeIdentity:
    """A node's configuration, and its authenticated clients for the ledger and for its organisation's store."""

    def __init__(self, config: NodeEntry, store_address: str, watermark: Watermark) -> None:
        profile = Profile.load(config.identity)
        if profile.connection.role != "node":
            raise UserError(f"{config.identity} has the role {profile.connection.role}. Name a node's identity.")
        self.config = config
        self.name = profile.connection.name
        self.organisation = profile.connection.organisation
        self.client = Client(profile, watermark)
        self.store = StoreClient(profile, self.organisation, store_address)

    def declare_budget(self) -> None:
        """If the node has a privacy budget, wait until the aggregator has recorded it for each of the datasets."""
        try:
            self._send_declarations()
        except StoreError as error:
            log.warning("%s waits for its aggregator, to declare its privacy budget: %s", self.name, error)
            retry_call(self._send_declarations, StoreError, interval_seconds=_STORE_RETRY_SECONDS)

    def _send_declarations(self) -> None:
        for dataset_name in self.config.datasets if self.config.budget else ():
            self.store.declare_budget(dataset_name)


class ParticipatingNode:
    """A node in one job: its client index, its local training samples and its privacy account, if it has one."""

    def __init__(self, identity: NodeIdentity, client_index: int, context: JobContext) -> None:
        job_name = context.record.proposal.job_name
        self.identity = identity
        self.client_index = client_index
        self.contract = Contract(identity.client, job_name)
        self.privacy_account = open_node_account(
            identity.config, identity.name, job_name, context.job_spec, context.torch_model
        )
        self.dataset = NodeDataset(identity.config, identity.name, context.job_spec)
        identity.declare_budget()  # The store may have been restored since the node started.
