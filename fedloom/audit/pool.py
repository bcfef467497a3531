"""Verification of the pool's record. No bundle holds its samples, so only contributions and votes are checked."""

from fedloom.audit.errors import require_true
from fedloom.audit.job_history import JobHistory
from fedloom.audit.quorums import count_ballots
from fedloom.ledger.profile import POOL_CHANNEL

_LOCATION = "The pool"


def verify_contributions(history: JobHistory) -> dict[int, int]:
    """Verify that each contribution that a quorum accepted was given as offered. Return sample counts by client."""
    calls = history.calls.get_calls(0, POOL_CHANNEL)
    accepted = count_ballots(
        history,
        _LOCATION,
        (participant.client_index for participant in history.participants),
        calls["VoteShares"],
        calls["FreezeShares"],
        lambda ballot, client_index: client_index in ballot.accepted,
    )
    offers = {call.client_index: call for call in calls["Offer"]}
    given_digests = {(call.client_index, call.chunk_index): call.private_data_digests for call in calls["Give"]}
    for client_index in accepted:
        chunks = offers[client_index].chunks if client_index in offers else []
        is_complete = chunks and all(
            given_digests.get((client_index, chunk_index)) == [chunk.digest] for chunk_index, chunk in enumerate(chunks)
        )
        reason = f"a quorum accepted the contribution of client {client_index}, which did not give what it offered"
        require_true(is_complete, _LOCATION, reason)
    return {client_index: offers[client_index].sample_count for client_index in accepted}


def list_unpurged_clients(history: JobHistory) -> list[int]:
    """Return the indices of the clients that gave a chunk and have no `Purge` call."""
    calls = history.calls.get_calls(0, POOL_CHANNEL)
    return sorted({call.client_index for call in calls["Give"]} - {call.client_index for call in calls["Purge"]})
