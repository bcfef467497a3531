"""The responses of the contract's queries. Aliases give the ledger's spelling; `docs/contract.md` has the rules."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from fedloom.metrics.exclusions import find_one_sided_exclusions
from fedloom.metrics.metrics_file import decode_digest
from fedloom.metrics.rejection_reasons import describe_ballot_reason

TerminationReason = Literal["", "rounds", "target", "cancelled", "abandoned"]
"""Why a job ended; empty while it has not."""


class Record(BaseModel):
    """A JSON object of the contract. It validates by field name or alias, and serialises by alias."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class Invitation(Record):
    """An organisation that a proposal invites, with the number of nodes that it is to bring."""

    name: str
    node_count: int = Field(alias="nodes")


class PoolSpec(Record):
    """The pool settings that the contract enforces: the proof of work's zero bits and a contribution's size limit."""

    enabled: bool
    difficulty: int
    max_bytes: int


class JobProposal(Record):
    """The argument of `Propose`. `settings` is the job spec's JSON, which the contract does not parse."""

    job_name: str = Field(alias="job")
    purpose: str
    settings: str
    model_digest: str = Field(alias="model")
    rules_version: int = Field(alias="rules")
    organisations: list[Invitation]
    rounds: int
    min_updates: int
    max_samples: int
    pool: PoolSpec


class Participant(Record):
    """A node of a started job. `name` is its certificate's common name."""

    client_index: int = Field(alias="seat")
    organisation: str
    name: str


class JobRecord(Record):
    """A job's proposal, votes and phase. The dictionaries map organisations to node names or to reasons."""

    proposal: JobProposal
    proposer: str
    approvals: dict[str, list[str]]
    declined: dict[str, str]
    start_votes: list[str]
    cancel_votes: dict[str, str]
    departed: dict[str, str] = Field(alias="left")
    phase: Literal["proposed", "ready", "running", "ended"]
    termination_reason: TerminationReason = Field(alias="ending")
    members: list[str]
    participants: list[Participant] = Field(alias="roster")
    round_number: int = Field(alias="round")
    """The first round that is not final."""

    @property
    def quorum(self) -> int:
        """The smallest majority of the invited organisations."""
        return len(self.proposal.organisations) // 2 + 1

    @property
    def model_holders(self) -> list[str]:
        """The organisations that may hold the job's models. The proposer has the initial one, even as a non-member."""
        return list(dict.fromkeys([*self.members, self.proposer]))

    @property
    def active_members(self) -> list[str]:
        """The members that have not left."""
        return [member for member in self.members if member not in self.departed]


class JobStanding(Record):
    """The part of a job that the pool channel reads. None of it is ever undone."""

    proposal: JobProposal
    proposer: str
    members: list[str]
    participants: list[Participant] = Field(alias="roster")
    departed: list[str] = Field(alias="left")
    termination_reason: TerminationReason = Field(alias="ending")


class Submission(Record):
    """One client's update in a round."""

    client_index: int = Field(alias="seat")
    digest: str
    sample_count: int = Field(alias="samples")


class Ballot(Record):
    """An organisation's vote on a round's updates: reasons by refused client, and whether the accuracy test ran."""

    refused: dict[int, Annotated[str, AfterValidator(describe_ballot_reason)]]
    tested: bool


class Outcome(Record):
    """What an organisation attests as a round's result. Only round 0 has a `pool_digest`."""

    model_digest: str = Field(alias="model")
    report_digest: str = Field(alias="verdicts")
    next_selected: list[int] = Field(alias="next")
    pool_digest: str = Field(alias="pool")


class RoundRecord(Record):
    """One round's submissions, votes and result. Lists hold client indices or organisation names.

    `quorum_certificate`, `closed_by` and `frozen_by` are the values to pass to the round's calls.
    """

    round_number: int = Field(alias="round")
    phase: Literal["waiting", "submit", "permit", "attest", "final"]
    quorum_certificate: list[str] = Field(alias="basis")
    previous_model_digest: str = Field(alias="previous")
    selected: list[int]
    awaited: list[int]
    submissions: list[Submission]
    close_votes: list[str]
    closed_by: list[str]
    ballots: dict[str, Ballot]
    freeze_votes: list[str]
    frozen_by: list[str]
    permitted: list[int]
    attestations: dict[str, Outcome]
    result: Outcome | None
    agreed: list[str]
    dissenters: list[str]
    metrics: dict[str, dict[str, list[int]]] = Field(alias="measures")
    """What each organisation posted: the digest of a metrics file, or from an older aggregator the counts."""
    discarded: list[str]
    """The organisations that have recorded the deletion of the round's updates."""

    @property
    def submitted(self) -> list[int]:
        """The indices of the clients that have submitted."""
        return [submission.client_index for submission in self.submissions]

    @property
    def refused(self) -> dict[int, str]:
        """The clients whose updates have no permit, each with the reason of the first organisation by name."""
        reasons: dict[int, str] = {}
        for _, ballot in sorted(self.ballots.items(), reverse=True):
            reasons |= ballot.refused
        return {
            client_index: reasons.get(client_index, "no quorum permitted it")
            for client_index in self.submitted
            if client_index not in self.permitted
        }

    @property
    def metrics_digests(self) -> dict[str, str]:
        """The digest of each organisation's metrics file."""
        return {name: digest for name, posted in self.metrics.items() if (digest := decode_digest(posted))}

    @property
    def one_sided_exclusions(self) -> dict[int, list[str]]:
        """The refusing organisations of each update that has no permit although fewer than a quorum refused it."""
        if self.phase not in ("attest", "final"):
            return {}
        refusals = {organisation: ballot.refused for organisation, ballot in self.ballots.items()}
        return find_one_sided_exclusions(self.submitted, self.permitted, refusals, len(self.quorum_certificate))


class FinalRound(RoundRecord):
    """A round on whose result a quorum has agreed."""

    result: Outcome


class JobStatus(Record):
    """A job with its first round that is not final, if it has one."""

    job: JobRecord
    """Without the proposal's settings and without the participants."""
    round_record: RoundRecord | None = Field(alias="round")


class ChunkDescriptor(Record):
    """The digest and length of one chunk of a contribution."""

    digest: str
    byte_count: int = Field(alias="bytes")


class Offer(Record):
    """A node's contribution to the pool, or its `refusal`. It is `complete` once every chunk has been given."""

    client_index: int = Field(alias="seat")
    sample_count: int = Field(alias="samples")
    chunks: list[ChunkDescriptor]
    key_digest: str = Field(alias="key")
    refusal: str
    complete: bool


class PoolBallot(Record):
    """An organisation's vote on the contributions, by client index."""

    accepted: list[int]
    refused: dict[int, str]


class PoolRecord(Record):
    """A job's pool. `accepted` is final once it is `sealed`."""

    offers: list[Offer] = Field(alias="shares")
    ballots: dict[str, PoolBallot]
    freeze_votes: list[str]
    sealed: bool
    accepted: list[int]
    purged: list[int]

    @property
    def unpurged(self) -> list[int]:
        """The indices of the clients whose chunks the peers may still hold."""
        return [offer.client_index for offer in self.offers if offer.chunks and offer.client_index not in self.purged]
