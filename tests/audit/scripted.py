"""A tiny job on a real ledger, whose every call the test makes itself, honestly or not. It needs no torch."""

import json
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from fabric_protos.common.common_pb2 import Envelope, Header, Payload
from fabric_protos.ledger.rwset.kvrwset.kv_rwset_pb2 import KVRWSet
from fabric_protos.ledger.rwset.rwset_pb2 import TxReadWriteSet
from fabric_protos.peer.proposal_pb2 import ChaincodeAction, Proposal
from fabric_protos.peer.proposal_response_pb2 import ProposalResponsePayload
from fabric_protos.peer.transaction_pb2 import ChaincodeActionPayload
from fabric_protos.peer.transaction_pb2 import Transaction as TransactionMessage

from fedloom.aggregation import LATEST_RULES_VERSION, RULES, Participation, PlaintextUpdates, ServerState, compute_round
from fedloom.audit import export
from fedloom.data.pool.proof_of_work import find_nonce
from fedloom.job import SHARED_SETTINGS, Job
from fedloom.ledger.client import Client, Transaction, Watermark
from fedloom.ledger.contract import Contract
from fedloom.ledger.profile import CHAINCODE, MAIN_CHANNEL, Profile
from fedloom.ledger.signatures import Signer
from fedloom.ledger.store.blob_store import KEYS, MODELS, POOL, BlobStore, get_updates_namespace
from fedloom.ledger.validation import compute_proposal_hash
from fedloom.network import Network
from fedloom.protocol.job_spec import JobSpec
from fedloom.tensors import weights
from fedloom.tensors.update import Update, encode_update, make_label, make_update
from tests.ledger.calls import ORGANISATIONS

LAYOUT = weights.Layout(parameters=("weight", "bias"))
POOL_SAMPLES, POOL_KEY = b"samples of the pool, which no bundle may hold", b"a key of thirty-two secret bytes"
REFERENCE_SETTINGS = {"rounds": 2, "purpose": "Find <script>faults</script>", "pool": {"alpha": 0.5, "difficulty": 0}}
"""The job settings that `run_reference_job` needs."""


class ScriptedJob:
    """Acts as every identity of one job. Each organisation has one node, whose client index is the organisation's.

    All clients share a watermark, so every call reads at or after the commits before it, on any peer.
    """

    def __init__(
        self,
        network: Network,
        directory: Path,
        stack: ExitStack,
        organisations: Sequence[str],
        rules_version: int,
        settings: dict[str, Any],
    ) -> None:
        self.network, self.directory, self.name = network, directory, f"audit-{secrets.token_hex(4)}"
        self.organisations, self.quorum = organisations, list(organisations[: len(organisations) // 2 + 1])
        defaults = {"rounds": 1, "data": {"clients": len(organisations)}, "defence": {"name": "none"}}
        self.settings = Job(**defaults | settings)
        self.blob_store, self.round_number = BlobStore(directory / "store"), 0
        self._stack, self._watermark, self._generator = stack, Watermark(), np.random.default_rng(1)
        self._contracts: dict[tuple[str, str], Contract] = {}
        model = {"weight": np.ones((2, 4), np.float32), "bias": np.ones(2, np.float32)}
        self.state = ServerState.from_report(LAYOUT, model, None, rules_version)
        self.model_digest = self.store_blob(weights.to_bytes(model))
        self.job_spec = JobSpec(
            dataset_name="made-up",
            model_name="tiny",
            sample_schema={"shape": (4,), "dtype": "float32", "classes": 2},
            layout_digest=self.store_blob(LAYOUT.to_bytes()),
            model_bytes=40,
            start="uploaded",
            client_count=len(organisations),
            **{name: getattr(self.settings, name) for name in SHARED_SETTINGS},
        )

    def get_contract(self, organisation: str = "Org1", role: str = "admin") -> Contract:
        """Return the contract as seen by the organisation's identity with this role."""
        if (organisation, role) not in self._contracts:
            profile = Profile.load(self.network.identity(organisation, role, role))
            client = self._stack.enter_context(Client(profile, self._watermark))
            self._contracts[organisation, role] = Contract(client, self.name)
        return self._contracts[organisation, role]

    def get_quorum_contracts(self, role: str = "aggregator") -> list[Contract]:
        """Return `get_contract` for each organisation in `quorum`."""
        return [self.get_contract(organisation, role) for organisation in self.quorum]

    def store_blob(self, content: bytes, namespace: str = MODELS) -> str:
        """Add `content` to the job's blob store, and return its digest."""
        return self.blob_store.add_blob(self.name, namespace, content)

    def propose_job(self, **overrides: Any) -> None:
        """Propose the job as Org1. `overrides` replace fields of the `JobProposal`."""
        node_counts = dict.fromkeys(self.organisations, 1)
        proposal = self.job_spec.to_proposal(self.name, self.settings.purpose, self.model_digest, node_counts)
        overrides = {"rules_version": self.state.rules_version} | overrides
        self.get_contract().propose_job(proposal.model_copy(update=overrides))

    def start_job(self, **overrides: Any) -> None:
        """Propose the job with `overrides`, approve it as every organisation, and start it."""
        self.propose_job(**overrides)
        for organisation in self.organisations:
            self.get_contract(organisation).approve_job(["node"])
        self.get_contract().start_job()

    def fill_pool(self) -> str:
        """Seal a pool to which only Org1's node contributes, and return its digest."""
        node = self.get_contract("Org1", "node")
        node.offer_contribution(
            nonce=find_nonce(self.name, "Org1", "node", self.settings.pool.difficulty),
            sample_count=5,
            chunks=[POOL_SAMPLES],
            key_digest=self.store_blob(POOL_KEY, KEYS),
        )
        node.give_chunk(0, POOL_SAMPLES)
        for aggregator in self.get_quorum_contracts():
            aggregator.vote_contributions(accepted=[0], refused={})
        return self.store_blob(POOL_SAMPLES, POOL)

    def attest_start(self, pool_digest: str = "", next_selected: list[int] | None = None) -> None:
        """Attest round 0 as the quorum. By default it selects the clients that the job's seed does."""
        self.selected = self._sample_next_clients() if next_selected is None else next_selected
        for aggregator in self.get_quorum_contracts():
            aggregator.attest_start(
                model_digest=self.model_digest, pool_digest=pool_digest, next_selected=self.selected
            )

    def submit_updates(self, client_indices: Iterable[int] | None = None, scale: float = 0.01) -> None:
        """Begin the next round with random updates from `client_indices`, by default the selected clients."""
        self.round_number += 1
        self.updates: dict[int, Update] = {}
        self._digests: dict[int, str] = {}
        for client_index in self.selected if client_indices is None else client_indices:
            trained = {
                name: tensor + scale * self._generator.normal(size=tensor.shape).astype(tensor.dtype)
                for name, tensor in self.state.model.items()
            }
            update = self.updates[client_index] = make_update(LAYOUT, self.state.model, trained, 10 + client_index)
            content = encode_update(LAYOUT, update, make_label(self.name, self.round_number, client_index))
            digest = self._digests[client_index] = self.store_blob(content, get_updates_namespace(self.round_number))
            self.get_contract(self.organisations[client_index], "node").submit_update(
                self.round_number, self.quorum, update_digest=digest, sample_count=update.sample_count
            )

    def vote_close(self) -> None:
        """Vote as the quorum to close the round with the updates submitted so far."""
        for aggregator in self.get_quorum_contracts():
            aggregator.vote_close(self.round_number, self.quorum, submitted=sorted(self.updates))

    def cast_ballot(
        self, organisation: str, refused: Mapping[int, str] | None = None, closed_by: Sequence[str] = ()
    ) -> None:
        """Cast one organisation's ballot, which permits every update but those in `refused`."""
        self.get_contract(organisation, "aggregator").permit_updates(
            self.round_number, self.quorum, closed_by=closed_by, refused=refused or {}, tested=False
        )

    def permit_updates(self, refused: Mapping[int, str] | None = None, closed_by: Sequence[str] = ()) -> None:
        """Cast the same ballot as each organisation in the quorum, and drop the `refused` from `updates`."""
        for organisation in self.quorum:
            self.cast_ballot(organisation, refused, closed_by)
        self.updates = {index: update for index, update in self.updates.items() if index not in (refused or {})}

    def compute_attestation(self, updates: Mapping[int, Update] | None = None) -> dict[str, Any]:
        """Compute the round from `updates`, by default the permitted ones, and return `attest_round`'s keywords."""
        previous_model_digest = self.model_digest
        participation = Participation.from_submissions(
            dict(enumerate(self.organisations)), self.selected, self._digests
        )
        round_updates = PlaintextUpdates(LAYOUT, self.updates if updates is None else updates, participation)
        self.state, report = compute_round(self.settings, self.state, round_updates)
        self.model_digest = self.store_blob(weights.to_bytes(self.state.model))
        return {
            "ballots": self.quorum,
            "frozen_by": [],
            "previous_model_digest": previous_model_digest,
            "permitted": sorted(self.updates),
            "model_digest": self.model_digest,
            "report_digest": self.store_blob(report.to_bytes()),
            "next_selected": self._sample_next_clients(),
            "target_reached": False,
        }

    def attest_round(
        self, updates: Mapping[int, Update] | None = None, dissenter: str | None = None, **overrides: Any
    ) -> None:
        """Attest `compute_attestation(updates)` with `overrides` as the quorum, after `dissenter` attests another."""
        attestation = self.compute_attestation(updates) | overrides
        if dissenter:
            dissent = attestation | {"model_digest": weights.compute_digest(b"another")}
            self.get_contract(dissenter, "aggregator").attest_round(self.round_number, self.quorum, **dissent)
        for aggregator in self.get_quorum_contracts():
            aggregator.attest_round(self.round_number, self.quorum, **attestation)
        self.selected = attestation["next_selected"]

    def run_rounds(self, round_count: int = 1, refused: Mapping[int, str] | None = None, **overrides: Any) -> None:
        """Submit, permit and attest `round_count` rounds. `overrides` go to `attest_round`."""
        for _ in range(round_count):
            self.submit_updates()
            self.permit_updates(refused)
            self.attest_round(**overrides)

    def export_bundle(self, directory_name: str = "audit") -> Path:
        """Export the bundle as Org1's admin, set `export_summary`, and return the bundle's directory."""
        self.export_summary = export(self.get_contract(), self.directory / directory_name, [self.blob_store])
        return self.directory / directory_name

    def forge_call(
        self,
        organisation: str,
        role: str,
        function: str,
        writes: Mapping[str, Any],
        namespace: str = CHAINCODE,
        **arguments: Any,
    ) -> None:
        """Commit a call that the chaincode never ran: the quorum's peers endorse `writes` for it.

        `arguments` have the ledger's spelling. In a key of `writes`, "{}" stands for the job's name.
        """
        client = self.get_contract(organisation, role).client
        call = client.propose(MAIN_CHANNEL, function, json.dumps({"job": self.name} | arguments))
        proposal = Proposal.FromString(call.signed.proposal_bytes)
        header = Header.FromString(proposal.header)
        entries = [{"key": key.format(self.name), "value": json.dumps(value).encode()} for key, value in writes.items()]
        write_set = TxReadWriteSet(
            ns_rwset=[{"namespace": namespace, "rwset": KVRWSet(writes=entries).SerializeToString()}]
        )
        response = ProposalResponsePayload(
            proposal_hash=compute_proposal_hash(header.channel_header, header.signature_header, proposal.payload),
            extension=ChaincodeAction(results=write_set.SerializeToString()).SerializeToString(),
        ).SerializeToString()
        peers = [load_peer_signer(self.network, name) for name in self.quorum]
        endorsements = [
            {"endorser": peer.identity, "signature": peer.sign_message(response + peer.identity)} for peer in peers
        ]
        action = ChaincodeActionPayload(
            chaincode_proposal_payload=proposal.payload,
            action={"proposal_response_payload": response, "endorsements": endorsements},
        )
        data = TransactionMessage(actions=[{"header": header.signature_header, "payload": action.SerializeToString()}])
        payload = Payload(header=header, data=data.SerializeToString()).SerializeToString()
        envelope = Envelope(payload=payload, signature=call.peers.signer.sign_message(payload))
        Transaction(call.peers, MAIN_CHANNEL, call.transaction_id, envelope, b"").commit()

    def _sample_next_clients(self) -> list[int]:
        if self.round_number >= self.settings.rounds:
            return []
        sample_clients = RULES[self.state.rules_version].sample_clients
        return sample_clients(self.settings, self.round_number + 1, dict(enumerate(self.organisations)))


@contextmanager
def create_scripted_job(
    network: Network,
    directory: Path,
    organisations: Sequence[str] = ORGANISATIONS,
    rules_version: int = LATEST_RULES_VERSION,
    **settings: Any,
) -> Iterator[ScriptedJob]:
    """Yield a job with these job-file `settings` that is not proposed yet, and close its clients afterwards."""
    with ExitStack() as stack:
        yield ScriptedJob(network, directory, stack, organisations, rules_version, settings)


def load_peer_signer(network: Network, organisation: str) -> Signer:
    """Return a signer with the key of the organisation's first peer."""
    return load_signer(network.directory / network.get_servers("peer", organisation)[0].path, organisation)


def load_signer(identity_directory: Path, organisation: str) -> Signer:
    """Return a signer with the certificate and key in `identity_directory`."""
    certificate, key = ((identity_directory / name).read_bytes() for name in ("cert.pem", "key.pem"))
    return Signer(organisation, certificate, key)


def run_reference_job(job: ScriptedJob) -> tuple[Path, str, Path]:
    """Run two rounds with a pool, a refusal and a dissenter.

    Return the bundle after round 1, that bundle's head, and the bundle of the finished job.
    """
    job.start_job()
    job.attest_start(pool_digest=job.fill_pool())
    job.run_rounds(refused={2: "it fails <b>the</b> accuracy test"})
    partial_bundle, partial_head = job.export_bundle("partial"), job.export_summary.head
    job.run_rounds(dissenter="Org3")
    job.get_contract().purge_contribution(0)
    return partial_bundle, partial_head, job.export_bundle()
