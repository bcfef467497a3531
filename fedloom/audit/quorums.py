"""Recount of each round's votes: the close votes, the permit ballots and the attestations."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from fedloom.audit.calls import OUTCOME_FIELDS, SignedCall
from fedloom.audit.errors import require_true
from fedloom.audit.job_history import JobHistory, find_nth_position

_get_outcome = attrgetter(*OUTCOME_FIELDS)


@dataclass(frozen=True)
class AttestedRound:
    """A round on whose outcome a quorum of attestations agree."""

    number: int
    calls: dict[str, list[SignedCall]]
    """By chaincode function, in ledger order."""
    outcome: SignedCall
    """The attestation that completed the quorum."""
    agreed: list[str]
    """The organisations that attested `outcome`."""
    selected: list[int]
    """The client indices that the previous round's outcome selected."""

    @property
    def location(self) -> str:
        """The location that an `AuditError` gives for this round."""
        return f"Round {self.number}"

    @property
    def dissenters(self) -> list[str]:
        """The organisations that attested another outcome."""
        return [call.organisation for call in self.calls["Attest"] if call.organisation not in self.agreed]

    @property
    def permitted_submissions(self) -> list[SignedCall]:
        """The `Submit` calls of the updates that `outcome` was computed from."""
        return [call for call in self.calls["Submit"] if call.client_index in self.outcome.permitted]


def iterate_attested_rounds(history: JobHistory) -> Iterator[AttestedRound]:
    """Yield each round that a quorum attested, from round 0 on, after verifying its votes."""
    # Check 7: each round was closed, permitted and attested by the chaincode's rules.
    termination = min(history.find_early_terminations().values(), default=None)
    previous_outcome, absent_clients, round_number = None, set[int](), 0
    while round_number <= history.proposal.rounds:
        if not (attested := _find_attested_round(history, round_number, previous_outcome)):
            break
        if previous_outcome:
            submissions = attested.calls["Submit"]
            for call in submissions:
                require_true(not termination or call.position < termination, call.location, "the job had ended")
            _check_submissions(history, attested, previous_outcome, absent_clients)
            _check_permits(history, attested)
            absent_clients = (absent_clients | set(attested.selected)) - {call.client_index for call in submissions}
            expected_start, actual_start = previous_outcome.model_digest, attested.outcome.previous_model_digest
        else:
            expected_start, actual_start = history.proposal.model_digest, attested.outcome.model_digest
        reason = f"its quorum did not start from the agreed model {expected_start}"
        require_true(actual_start == expected_start, attested.location, reason)
        yield attested
        previous_outcome, round_number = attested.outcome, round_number + 1
    last_called = history.calls.get_last_round_number()
    was_opened = last_called <= min(round_number, history.proposal.rounds)
    require_true(was_opened, f"Round {last_called}", "it has calls, but was never opened")


def count_ballots(
    history: JobHistory,
    location: str,
    client_indices: Iterable[int],
    ballots: list[SignedCall],
    freeze_votes: list[SignedCall],
    is_permitted: Callable[[SignedCall, int], bool],
) -> list[int]:
    """Return those of `client_indices` that a quorum of `ballots` permits.

    Every other client must be unable to reach a quorum with the outstanding ballots, unless a quorum froze the vote.
    """
    frozen_at = find_nth_position((call.position for call in freeze_votes), history.quorum)
    if frozen_at:
        is_in_order = history.quorum <= len(ballots) and ballots[-1].position < frozen_at
        reason = "its ballots were frozen before a quorum was in, or one was cast afterwards"
        require_true(is_in_order, location, reason)
    require_true(ballots, location, "nobody cast a ballot")
    outstanding_count, permitted = len(history.members) - len(ballots), []
    for client_index in sorted(client_indices):
        permit_count = sum(is_permitted(ballot, client_index) for ballot in ballots)
        if permit_count >= history.quorum:
            permitted.append(client_index)
        else:
            is_decided = frozen_at or permit_count + outstanding_count < history.quorum
            require_true(is_decided, location, f"the ballots had not decided on client {client_index}")
    return permitted


def _find_attested_round(
    history: JobHistory, round_number: int, previous_outcome: SignedCall | None
) -> AttestedRound | None:
    calls = history.calls.get_calls(round_number)
    for candidate in calls["Attest"]:
        matching = [call for call in calls["Attest"] if _get_outcome(call) == _get_outcome(candidate)]
        if len(matching) >= history.quorum:
            agreed = [call.organisation for call in matching]
            selected = previous_outcome.next_selected if previous_outcome else []
            return AttestedRound(round_number, calls, matching[history.quorum - 1], agreed, selected)
    return None


def _check_submissions(
    history: JobHistory, attested: AttestedRound, previous_outcome: SignedCall, absent_clients: set[int]
) -> None:
    """Verify each submission, and that the round closed with all awaited updates or by a quorum's vote.

    `absent_clients` missed their last round, and are awaited again only after a `Report` call.
    """
    location, calls, proposal = attested.location, attested.calls, history.proposal
    require_true(calls["Permit"], location, "nobody cast a ballot")
    first_ballot_at = calls["Permit"][0].position
    close_votes = (call.position for call in calls["Close"] if call.position < first_ballot_at)
    closed_by_vote_at = find_nth_position(close_votes, history.quorum)
    for call in calls["Submit"]:
        is_selected = call.client_index in attested.selected
        require_true(is_selected, call.location, f"client {call.client_index} was not selected")
        was_open = previous_outcome.position < call.position < (closed_by_vote_at or first_ballot_at)
        require_true(was_open, call.location, "the round was not open")
        is_in_range = 1 <= call.sample_count <= proposal.max_samples
        require_true(is_in_range, call.location, "its count of samples is outside the job's limit")
    awaited = (set(attested.selected) - absent_clients) | {call.client_index for call in calls["Report"]}
    missing = sorted(awaited - {call.client_index for call in calls["Submit"]})
    reason = f"it was validated without clients {missing}, and no quorum had voted to close it"
    require_true(closed_by_vote_at or not missing, location, reason)
    has_min_updates = len(calls["Submit"]) >= proposal.min_updates
    require_true(has_min_updates, location, "it closed with fewer updates than the job's minimum")


def _check_permits(history: JobHistory, attested: AttestedRound) -> None:
    """Verify that the outcome used exactly the updates that the ballots before it permit."""
    outcome = attested.outcome
    ballots, freeze_votes = (
        [call for call in attested.calls[function] if call.position < outcome.position]
        for function in ("Permit", "Freeze")
    )
    permitted = count_ballots(
        history,
        attested.location,
        (call.client_index for call in attested.calls["Submit"]),
        ballots,
        freeze_votes,
        lambda ballot, client_index: client_index not in ballot.refused,
    )
    reason = f"its quorum used the updates of clients {outcome.permitted}, but the ballots permit {permitted}"
    require_true(outcome.permitted == permitted, attested.location, reason)
