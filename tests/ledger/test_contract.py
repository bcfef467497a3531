"""The typed methods against the real chaincode, and the exact JSON that they put on the ledger."""

import json

import pytest
from fabric_protos.common.common_pb2 import Envelope, Payload
from fabric_protos.peer.chaincode_pb2 import ChaincodeInvocationSpec
from fabric_protos.peer.proposal_pb2 import ChaincodeProposalPayload
from fabric_protos.peer.transaction_pb2 import ChaincodeActionPayload, Transaction

from fedloom.ledger.client import Watermark
from fedloom.ledger.contract import Contract
from fedloom.ledger.errors import Refused
from fedloom.ledger.peers import PeerPool
from fedloom.ledger.records import JobProposal
from tests.ledger.calls import ORGANISATIONS, build_proposal, compute_digest, generate_job_name, propose_job

INITIAL_MODEL, MODEL, REPORT, POOL, KEY, UPDATE, VALUE, CHUNK = map(
    compute_digest, (b"model", b"next model", b"report", b"pool", b"key", b"update", b"value", b"chunk")
)
QUORUM = ["Org1", "Org2"]


class ScriptedJob:
    """Contracts of one job for every role, by organisation index. Their clients share a watermark."""

    def __init__(self, clients):
        self.name = generate_job_name()
        self.admins, self.aggregators, self.nodes = (
            [Contract(clients.open_client(organisation, role), self.name) for organisation in ORGANISATIONS]
            for role in ("admin", "aggregator", "node")
        )

    def propose_job(self, **changes):
        arguments = build_proposal(self.name, **changes)
        commit = self.admins[0].propose_job(JobProposal.model_validate_json(arguments))
        self.assert_call(commit, "Propose", **json.loads(arguments))

    def assert_call(self, commit, function, **expected_arguments):
        """The block holds a call of `function` with these arguments, in this order, after `job`."""
        client = self.admins[0].client
        arguments = next(
            read_arguments(envelope)
            for envelope in client.block(commit.channel, commit.block_number).data.data
            if commit.transaction_id.encode() in envelope
        )
        assert arguments == [function, json.dumps({"job": self.name} | expected_arguments)]


def read_arguments(envelope):
    (action,) = Transaction.FromString(Payload.FromString(Envelope.FromString(envelope).payload).data).actions
    proposal = ChaincodeActionPayload.FromString(action.payload).chaincode_proposal_payload
    invocation = ChaincodeInvocationSpec.FromString(ChaincodeProposalPayload.FromString(proposal).input)
    return [argument.decode() for argument in invocation.chaincode_spec.input.args]


@pytest.fixture
def job(clients):
    return ScriptedJob(clients)


def test_calls_of_a_job_that_starts_with_a_quorum_and_is_cancelled(job):
    job.propose_job()
    job.assert_call(job.admins[2].decline_job("no consent"), "Decline", reason="no consent")
    for admin in job.admins[:2]:
        job.assert_call(admin.approve_job(("node",)), "Approve", nodes=["node"])
        job.assert_call(admin.vote_start(), "VoteStart")
    job.assert_call(job.aggregators[1].start_job(), "Start")
    job.assert_call(job.admins[0].vote_cancel("enough"), "Cancel", reason="enough")
    job.assert_call(job.admins[1].leave_job("done"), "Leave", reason="done")
    standing = job.nodes[2].get_standing()
    assert (standing.members, standing.departed, standing.termination_reason) == (QUORUM, ["Org2"], "abandoned")


def test_calls_of_a_pool_and_a_round_with_timeouts(job):
    job.propose_job(rounds=2)
    for admin in job.admins:
        admin.approve_job(["node"])
    job.admins[0].start_job()
    first, second = aggregators = job.aggregators[:2]

    commit = job.nodes[0].offer_contribution(nonce="0", sample_count=1, chunks=[b"chunk"], key_digest=KEY)
    job.assert_call(commit, "Offer", nonce="0", samples=1, chunks=[{"digest": CHUNK, "bytes": 5}], key=KEY)
    job.assert_call(job.nodes[0].give_chunk(0, b"chunk"), "Give", index=0)
    job.assert_call(job.nodes[1].refuse_contribution("private"), "Offer", refusal="private")
    assert second.get_chunk(0, 0) == b"chunk"
    job.assert_call(first.vote_contributions(accepted=[0], refused={}), "VoteShares", accepted=[0], refused={})
    commit = second.vote_contributions(accepted=[], refused={0: "corrupt"})
    job.assert_call(commit, "VoteShares", accepted=[], refused={"0": "corrupt"})
    for aggregator in aggregators:
        job.assert_call(aggregator.vote_freeze_contributions(ballots=QUORUM), "FreezeShares", ballots=QUORUM)
    assert job.nodes[2].get_pool().sealed
    for aggregator in aggregators:
        commit = aggregator.attest_start(model_digest=INITIAL_MODEL, pool_digest=POOL, next_selected=range(3))
        job.assert_call(commit, "Attest", round=0, model=INITIAL_MODEL, pool=POOL, next=[0, 1, 2])

    step = {"round": 1, "basis": QUORUM}
    for node in job.nodes[:2]:
        commit = node.submit_update(1, QUORUM, update_digest=UPDATE, sample_count=7)
        job.assert_call(commit, "Submit", **step, digest=UPDATE, samples=7)
    for aggregator in aggregators:
        job.assert_call(aggregator.vote_close(1, QUORUM, submitted=[0]), "Close", **step, submitted=[0])
    commit = first.reveal_value(1, QUORUM, closed_by=QUORUM, step="coins", value=VALUE)
    job.assert_call(commit, "Open", **step, closed_by=QUORUM, step="coins", value=VALUE)
    assert second.get_reveals(1)["coins"] == {"Org1": VALUE}
    commit = first.permit_updates(1, QUORUM, closed_by=QUORUM, refused={1: "malformed"}, tested=True)
    job.assert_call(commit, "Permit", **step, closed_by=QUORUM, refused={"1": "malformed"}, tested=True)
    second.permit_updates(1, QUORUM, closed_by=QUORUM, refused={}, tested=False)
    for aggregator in aggregators:
        job.assert_call(aggregator.vote_freeze(1, ballots=QUORUM), "Freeze", round=1, ballots=QUORUM)
    for aggregator in aggregators:
        commit = aggregator.attest_round(
            1,
            QUORUM,
            ballots=QUORUM,
            frozen_by=QUORUM,
            previous_model_digest=INITIAL_MODEL,
            permitted=[0],
            model_digest=MODEL,
            report_digest=REPORT,
            next_selected=[0, 2],
            target_reached=False,
        )
        votes = {"ballots": QUORUM, "frozen_by": QUORUM, "previous": INITIAL_MODEL, "permitted": [0]}
        job.assert_call(commit, "Attest", **step, **votes, model=MODEL, verdicts=REPORT, next=[0, 2], reached=False)
    job.assert_call(first.post_metrics(1, QUORUM, counts={"hits": (1, 2)}), "Measure", **step, counts={"hits": [1, 2]})
    job.assert_call(first.confirm_discard(1, QUORUM), "Discard", **step)
    job.assert_call(job.nodes[2].report_available(2, QUORUM), "Report", round=2, basis=QUORUM)
    final_round = job.nodes[2].get_final_round(1)
    assert (final_round.result.model_digest, final_round.refused) == (MODEL, {1: "its file is malformed"})

    for admin in job.admins[1:]:
        admin.vote_cancel("enough")
    job.assert_call(first.purge_contribution(0), "Purge", seat=0)


def test_a_repeated_call_returns_a_commit_that_covers_the_first(job, clients):
    job.propose_job()
    first = job.admins[1].approve_job(["node"])
    repeated = job.admins[1].approve_job(["other"])
    assert (repeated.channel, repeated.transaction_id) == (first.channel, "")
    assert repeated.block_number >= first.block_number
    reader = Contract(clients.open_client("Org3", watermark=Watermark()), job.name)
    assert reader.read_after(repeated).get_job().approvals == {"Org2": ["node"]}


def test_a_raw_call_reaches_the_chaincode_unchecked(job):
    job.propose_job()
    with pytest.raises(Refused, match="invalid"):
        job.admins[0].submit_raw("Approve", {"nodes": ["node"], "unknown": 1})
    with pytest.raises(Refused, match="missing"):
        job.admins[0].evaluate_raw("Job", {"job": "nowhere"})


def test_reading_its_own_writes_costs_a_client_no_extra_call(admin, monkeypatch):
    monkeypatch.setattr("fedloom.ledger.peers._STALL_CHECK_SECONDS", 3600)
    propose_job(admin)
    signed_functions, sign_proposal = [], admin.peers.signer.sign_proposal

    def record_function(channel, chaincode, args, transient):
        signed_functions.append(args[0])
        return sign_proposal(channel, chaincode, args, transient)

    monkeypatch.setattr(admin.peers.signer, "sign_proposal", record_function)
    monkeypatch.setattr(PeerPool, "_wait_for_commit", lambda *_: pytest.fail("the peer is known to have the commit"))
    job_name, _ = propose_job(admin)
    Contract(admin, job_name).get_status()
    assert signed_functions == [b"Propose", b"Status"]


def test_an_update_that_fewer_than_a_quorum_refused_is_a_one_sided_exclusion(job):
    job.propose_job(pool={"enabled": False, "difficulty": 0, "max_bytes": 0})
    for admin in job.admins[:2]:
        admin.approve_job(["node"])
        admin.vote_start()
    job.admins[0].start_job()
    first, second, _ = job.aggregators
    for aggregator in (first, second):
        aggregator.attest_start(model_digest=INITIAL_MODEL, pool_digest="", next_selected=[0, 1])
    for node in job.nodes[:2]:
        node.submit_update(1, QUORUM, update_digest=UPDATE, sample_count=1)
    assert first.get_round(1).one_sided_exclusions == {}
    first.permit_updates(1, QUORUM, closed_by=[], refused={0: "malformed"}, tested=False)
    second.permit_updates(1, QUORUM, closed_by=[], refused={0: "malformed", 1: "malformed"}, tested=False)
    assert first.get_round(1).one_sided_exclusions == {1: ["Org2"]}
