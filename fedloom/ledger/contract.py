"""Typed calls of the chaincode's functions, for one job and one identity. `docs/contract.md` has their rules."""

import json
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, Self

from fedloom.ledger.client import Client, Commit
from fedloom.ledger.errors import Refused, Unavailable
from fedloom.ledger.profile import MAIN_CHANNEL, POOL_CHANNEL
from fedloom.ledger.records import FinalRound, JobProposal, JobRecord, JobStanding, JobStatus, PoolRecord, RoundRecord

MAX_REASON_BYTES = 200
MAX_PAGE_SIZE = 100
_POOL_FUNCTIONS = {"Offer", "Give", "VoteShares", "FreezeShares", "Pool", "Chunk", "Purge"}


class Contract:
    """The job `job_name` on the ledger, accessed with the identity of `client`.

    Every write returns its commit and is idempotent (see `submit_raw`). A `quorum_certificate` names a quorum of
    organisations whose attestations of the previous round agree, unless the method says otherwise.
    """

    def __init__(self, client: Client, job_name: str) -> None:
        self.client, self.job_name = client, job_name
        self.organisation = client.profile.connection.organisation
        self._round_hint = 0

    def read_after(self, commit: Commit) -> Self:
        """Make every later call of the client run at or after `commit`, which can be another client's."""
        self.client.watermark.advance_to(commit)
        return self

    # Jobs

    def propose_job(self, proposal: JobProposal) -> Commit:
        """Propose the job. This also succeeds if another proposal has its name, so compare the record."""
        return self.submit_raw("Propose", proposal.model_dump())

    def approve_job(self, node_names: Sequence[str]) -> Commit:
        """Approve the job with the nodes whose certificates have `node_names`. An earlier answer stays in force."""
        return self.submit_raw("Approve", {"nodes": list(node_names)})

    def decline_job(self, reason: str) -> Commit:
        """Decline the job. An earlier answer stays in force."""
        return self.submit_raw("Decline", {"reason": reason})

    def vote_start(self) -> Commit:
        """Vote to start the job without the organisations that have not approved it."""
        return self.submit_raw("VoteStart", {})

    def start_job(self) -> Commit:
        """Start a job that has every approval, or a quorum of start votes."""
        return self.submit_raw("Start", {})

    def vote_cancel(self, reason: str) -> Commit:
        """Vote to cancel the job."""
        return self.submit_raw("Cancel", {"reason": reason})

    def leave_job(self, reason: str) -> Commit:
        """Withdraw the organisation from the job. Its earlier votes still count."""
        return self.submit_raw("Leave", {"reason": reason})

    # Rounds

    def submit_update(
        self, round_number: int, quorum_certificate: Sequence[str], *, update_digest: str, sample_count: int
    ) -> Commit:
        """Submit the digest of the calling node's update."""
        return self._submit_in_round(
            "Submit", round_number, quorum_certificate, {"digest": update_digest, "samples": sample_count}
        )

    def report_available(self, round_number: int, quorum_certificate: Sequence[str]) -> Commit:
        """Have the round wait for the calling node again, after it missed its last round."""
        return self._submit_in_round("Report", round_number, quorum_certificate, {})

    def vote_close(self, round_number: int, quorum_certificate: Sequence[str], *, submitted: Sequence[int]) -> Commit:
        """Vote that the round's deadline has passed. `submitted` has at least `min_updates` client indices."""
        return self._submit_in_round("Close", round_number, quorum_certificate, {"submitted": list(submitted)})

    def permit_updates(
        self,
        round_number: int,
        quorum_certificate: Sequence[str],
        *,
        closed_by: Sequence[str],
        refused: Mapping[int, str],
        tested: bool,
    ) -> Commit:
        """Cast the ballot that permits every update not in `refused`, which maps client indices to reasons.

        `closed_by` names the close votes, if the round needed any. `tested` says whether the accuracy test ran.
        """
        arguments = {"closed_by": list(closed_by), "refused": dict(refused), "tested": tested}
        return self._submit_in_round("Permit", round_number, quorum_certificate, arguments)

    def vote_freeze(self, round_number: int, *, ballots: Sequence[str]) -> Commit:
        """Vote that the round's missing ballots have timed out. `ballots` names a quorum that has cast one."""
        return self.submit_raw("Freeze", {"round": round_number, "ballots": list(ballots)})

    def attest_start(self, *, model_digest: str, pool_digest: str, next_selected: Sequence[int]) -> Commit:
        """Attest round 0: the initial model, the sealed pool ("" without one) and the clients of round 1."""
        arguments = {"round": 0, "model": model_digest, "pool": pool_digest, "next": list(next_selected)}
        return self.submit_raw("Attest", arguments)

    def attest_round(
        self,
        round_number: int,
        quorum_certificate: Sequence[str],
        *,
        ballots: Sequence[str],
        frozen_by: Sequence[str],
        previous_model_digest: str,
        permitted: Sequence[int],
        model_digest: str,
        report_digest: str,
        next_selected: Sequence[int],
        target_reached: bool,
    ) -> Commit:
        """Attest a round's result. `ballots` and `frozen_by` name the organisations whose votes decide `permitted`."""
        arguments = {
            "ballots": list(ballots),
            "frozen_by": list(frozen_by),
            "previous": previous_model_digest,
            "permitted": list(permitted),
            "model": model_digest,
            "verdicts": report_digest,
            "next": list(next_selected),
            "reached": target_reached,
        }
        return self._submit_in_round("Attest", round_number, quorum_certificate, arguments)

    def reveal_value(
        self, round_number: int, quorum_certificate: Sequence[str], *, closed_by: Sequence[str], step: str, value: str
    ) -> Commit:
        """Reveal the organisation's `value`, 32 bytes in hex, for one `step` of a secret-shared round."""
        arguments = {"closed_by": list(closed_by), "step": step, "value": value}
        return self._submit_in_round("Open", round_number, quorum_certificate, arguments)

    def post_metrics(
        self, round_number: int, quorum_certificate: Sequence[str], *, counts: Mapping[str, Sequence[int]]
    ) -> Commit:
        """Post `counts`, which the whole network can read, for a final round that `quorum_certificate` attests.

        An aggregator posts only `fedloom.metrics.metrics_file.encode_digest` of its metrics file.
        """
        arguments = {"counts": {name: list(values) for name, values in counts.items()}}
        return self._submit_in_round("Measure", round_number, quorum_certificate, arguments)

    def confirm_discard(self, round_number: int, quorum_certificate: Sequence[str]) -> Commit:
        """Record the deletion of a final round's updates. Here `quorum_certificate` attests that round itself."""
        return self._submit_in_round("Discard", round_number, quorum_certificate, {})

    # The pool

    def offer_contribution(self, *, nonce: str, sample_count: int, chunks: Sequence[bytes], key_digest: str) -> Commit:
        """Offer a contribution by the digests and lengths of its encrypted `chunks`. `nonce` is the proof of work."""
        descriptors = [{"digest": sha256(chunk).hexdigest(), "bytes": len(chunk)} for chunk in chunks]
        return self.submit_raw(
            "Offer", {"nonce": nonce, "samples": sample_count, "chunks": descriptors, "key": key_digest}
        )

    def refuse_contribution(self, reason: str) -> Commit:
        """Record why the calling node contributes nothing to the pool."""
        return self.submit_raw("Offer", {"refusal": reason})

    def give_chunk(self, chunk_index: int, chunk: bytes) -> Commit:
        """Store one offered chunk as private data."""
        return self.submit_raw("Give", {"index": chunk_index}, {"chunk": chunk})

    def vote_contributions(self, *, accepted: Sequence[int], refused: Mapping[int, str]) -> Commit:
        """Cast the ballot on the contributions, by client index. Any that is not in `accepted` counts as refused."""
        return self.submit_raw("VoteShares", {"accepted": list(accepted), "refused": dict(refused)})

    def vote_freeze_contributions(self, *, ballots: Sequence[str]) -> Commit:
        """Vote that the pool's missing ballots have timed out. `ballots` names a quorum that has cast one."""
        return self.submit_raw("FreezeShares", {"ballots": list(ballots)})

    def purge_contribution(self, client_index: int) -> Commit:
        """Purge one client's chunks from every peer, after the job has ended."""
        return self.submit_raw("Purge", {"seat": client_index})

    # Queries

    def get_job(self) -> JobRecord:
        """Return the job's full record."""
        return JobRecord.model_validate_json(self.evaluate_raw("Job", {}))

    def get_status(self) -> JobStatus:
        """Return the job and its open round. The last result's round is sent as a hint, which saves a search."""
        status = JobStatus.model_validate_json(self.evaluate_raw("Status", {"round": self._round_hint}))
        self._round_hint = min(status.job.round_number, status.job.proposal.rounds)
        return status

    def get_standing(self) -> JobStanding:
        """Return the part of the job that the pool channel reads."""
        return JobStanding.model_validate_json(self.evaluate_raw("Standing", {}))

    def get_round(self, round_number: int) -> RoundRecord:
        """Return one round's record, in any phase."""
        return RoundRecord.model_validate_json(self.evaluate_raw("Round", {"round": round_number}))

    def get_final_round(self, round_number: int) -> FinalRound:
        """Return a round that the caller knows to be final. Raise Unavailable if the peer has no result for it."""
        if (round_record := self.get_round(round_number)).result:
            return FinalRound(**dict(round_record))
        raise Unavailable(f"The active peer does not have round {round_number} yet.")

    def list_rounds(self, first_round: int, limit: int = MAX_PAGE_SIZE) -> list[RoundRecord]:
        """Return the records of up to `limit` rounds, from `first_round` on."""
        page = json.loads(self.evaluate_raw("Rounds", {"first": first_round, "limit": limit}))
        return [RoundRecord.model_validate(entry) for entry in page["rounds"]]

    def get_reveals(self, round_number: int) -> dict[str, dict[str, str]]:
        """Return the values of `reveal_value` in one round, by step and organisation."""
        reveals: dict[str, dict[str, str]] = json.loads(self.evaluate_raw("Openings", {"round": round_number}))
        return reveals

    def get_pool(self) -> PoolRecord:
        """Return the pool's offers, ballots and state."""
        return PoolRecord.model_validate_json(self.evaluate_raw("Pool", {}))

    def get_chunk(self, client_index: int, chunk_index: int) -> bytes:
        """Return one encrypted chunk of a client's contribution."""
        return self.evaluate_raw("Chunk", {"seat": client_index, "index": chunk_index})

    # Untyped calls

    def submit_raw(
        self, function: str, arguments: Mapping[str, Any], transient: Mapping[str, bytes] | None = None
    ) -> Commit:
        """Commit a call of `function` with unchecked `arguments` in the ledger's spelling; `job` is added if absent.

        Every key is written once, so a `repeated` refusal, as after a crash, is success: the commit is then the peer's
        head, which includes the earlier write. Where another call may have written that key, check the record.
        """
        channel = _get_channel(function)
        try:
            return self.client.submit(channel, function, self._encode_arguments(arguments), transient=transient)
        except Refused as refusal:
            if refusal.code != "repeated":
                raise
        return self.client.get_head(channel)

    def evaluate_raw(self, function: str, arguments: Mapping[str, Any]) -> bytes:
        """Run the query `function` with `arguments` as for `submit_raw`, and return the unparsed response."""
        return self.client.evaluate(_get_channel(function), function, self._encode_arguments(arguments))

    def _submit_in_round(
        self, function: str, round_number: int, quorum_certificate: Sequence[str], arguments: Mapping[str, Any]
    ) -> Commit:
        return self.submit_raw(function, {"round": round_number, "basis": list(quorum_certificate), **arguments})

    def _encode_arguments(self, arguments: Mapping[str, Any]) -> str:
        return json.dumps({"job": self.job_name, **arguments})


def list_jobs(client: Client) -> list[str]:
    """Return the names of all jobs on the ledger, sorted."""
    job_names: list[str] = []
    page_start = ""
    while True:
        arguments = json.dumps({"bookmark": page_start, "limit": MAX_PAGE_SIZE})
        page = json.loads(client.evaluate(MAIN_CHANNEL, "Jobs", arguments))
        job_names += page["jobs"]
        if not (page_start := page["bookmark"]):
            return job_names


def _get_channel(function: str) -> str:
    return POOL_CHANNEL if function in _POOL_FUNCTIONS else MAIN_CHANNEL
