"""The node's entry point: one process that trains for one or more nodes of one organisation."""

from pathlib import Path

from fedloom.common.errors import UserError
from fedloom.ledger.client import Watermark
from fedloom.ledger.contract import Contract
from fedloom.ledger.records import JobRecord
from fedloom.service.config import NodeConfig, load_config
from fedloom.service.data_limits import check_table_sources
from fedloom.service.job_context import create_job_context
from fedloom.service.job_watcher import JobWatcher
from fedloom.service.node_budget import require_accounts
from fedloom.training.adversary import AdversaryFactory, build_adversary
from fedloom_node.job_handler import NodeJobHandler
from fedloom_node.participant import NodeIdentity, ParticipatingNode

_IGNORED_EVENTS = (
    "Submit",
    "Report",
    "Close",
    "Permit",
    "Freeze",
    "Measure",
    "Offer",
    "Give",
    "Purge",
    "Discard",
    "Open",
)
"""Events that neither open a round nor end a job, and so give a node nothing to do."""


def run_service(config_path: Path, adversary_factory: AdversaryFactory | None = None) -> None:
    """Run the nodes that the file at `config_path` lists, until interrupted.

    `adversary_factory` is needed only for an experiment, whose configuration sets `attack`.
    """
    config = load_config(NodeConfig, config_path)
    check_table_sources(config)
    require_accounts(config, config_path)
    adversary = build_adversary(config.attack, adversary_factory)
    watermark = Watermark()  # Shared, so that every node's calls see the events and commits of this whole process.
    identities = [NodeIdentity(entry, config.store, watermark) for entry in config.nodes]
    identities_by_name = {identity.name: identity for identity in identities}
    if len({identity.organisation for identity in identities}) > 1 or len(identities_by_name) < len(identities):
        raise UserError(
            f"{config_path}: `nodes` must list distinct nodes of one organisation. Use one file for each organisation."
        )
    for identity in identities:
        identity.declare_budget()

    def create_handler(contract: Contract, record: JobRecord) -> NodeJobHandler | None:
        participants = [
            participant
            for participant in record.participants
            if participant.organisation == contract.organisation and participant.name in identities_by_name
        ]
        if not participants or record.phase == "ended":
            return None
        context = create_job_context(record, config, adversary)
        nodes = [
            ParticipatingNode(identities_by_name[participant.name], participant.client_index, context)
            for participant in participants
        ]
        return NodeJobHandler(context, nodes)

    JobWatcher(identities[0].client, config, create_handler, _IGNORED_EVENTS).run_forever()
