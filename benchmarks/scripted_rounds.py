"""Commits a job's rounds through direct contract calls, with no training and an unchanged model."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from fedloom.aggregation import AggregationReport
from fedloom.ledger.client import Client, Commit, Watermark
from fedloom.ledger.contract import Contract
from fedloom.ledger.profile import Profile, Role
from fedloom.network import Network
from fedloom.tensors.weights import compute_digest

NODE = "player"


class ScriptedParticipants:
    """Each organisation's admin, aggregator and one node, whose client index is the organisation's index."""

    def __init__(self, network: Network, job_name: str, stack: ExitStack) -> None:
        watermark = Watermark()

        def open_contracts(role: Role, name: str) -> list[Contract]:
            profiles = (Profile.load(network.identity(each, role, name)) for each in network.organisations)
            return [Contract(stack.enter_context(Client(profile, watermark)), job_name) for profile in profiles]

        self.admins, self.aggregators = open_contracts("admin", "admin"), open_contracts("aggregator", "aggregator")
        self._nodes, self._quorum = open_contracts("node", NODE), list(network.organisations[:2])
        self._executor = stack.enter_context(ThreadPoolExecutor(len(self._nodes)))
        self._client_indices = list(range(len(self._nodes)))

    def start_job(self) -> None:
        """Approve and start the proposed job."""
        self._call_all(self.admins, lambda admin: admin.approve_job([NODE]))
        self.admins[0].start_job()
        self._proposal = self.admins[0].get_job().proposal
        self._call_all(
            self.aggregators,
            lambda aggregator: aggregator.attest_start(
                model_digest=self._proposal.model_digest, pool_digest="", next_selected=self._client_indices
            ),
        )

    def commit_round(
        self, report: AggregationReport, *, silent: Sequence[int] = (), refused: Mapping[int, str] = {}
    ) -> None:
        """Make a round final with the first two organisations' votes. The caller must store `report`.

        The clients in `silent` do not submit. `attestation` keeps the arguments of `Contract.attest_round`.
        """
        round_number, quorum, voters = report.round_number, self._quorum, self.aggregators[:2]
        submitted = [client_index for client_index in self._client_indices if client_index not in silent]
        self._call_all(
            [self._nodes[client_index] for client_index in submitted],
            lambda node: node.submit_update(
                round_number, quorum, update_digest=compute_digest(b"update"), sample_count=100
            ),
        )
        if silent:
            self._call_all(voters, lambda voter: voter.vote_close(round_number, quorum, submitted=submitted))
        closed_by = quorum if silent else []
        self._call_all(
            voters,
            lambda voter: voter.permit_updates(
                round_number, quorum, closed_by=closed_by, refused=refused, tested=False
            ),
        )
        self.attestation: dict[str, Any] = {
            "round_number": round_number,
            "quorum_certificate": quorum,
            "ballots": quorum,
            "frozen_by": [],
            "previous_model_digest": self._proposal.model_digest,
            "permitted": [client_index for client_index in submitted if client_index not in refused],
            "model_digest": self._proposal.model_digest,
            "report_digest": compute_digest(report.to_bytes()),
            "next_selected": self._client_indices if round_number < self._proposal.rounds else [],
            "target_reached": False,
        }
        self._call_all(voters, lambda voter: voter.attest_round(**self.attestation))

    def post_metrics(self, organisation: int, round_number: int, counts: Mapping[str, Sequence[int]]) -> None:
        """Post `counts` for a final round as the organisation with index `organisation`."""
        self.aggregators[organisation].post_metrics(round_number, self._quorum, counts=counts)

    def _call_all(self, contracts: Sequence[Contract], call: Callable[[Contract], Commit]) -> None:
        list(self._executor.map(call, contracts))
