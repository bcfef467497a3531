"""Messages that say which clients or organisations a job is waiting for."""

from collections.abc import Collection, Iterable

from fedloom.aggregation.secure.transcript import REVEAL_STEPS
from fedloom.ledger.contract import Contract
from fedloom.ledger.records import JobStatus
from fedloom.protocol.round_closing import find_closing_obstacle


def describe_status(status: JobStatus) -> str:
    """Return what the job is waiting for, according to the contract's phases alone."""
    job, round_record = status.job, status.round_record
    if not round_record or job.phase != "running":
        return f"The job is {job.phase}."
    if round_record.phase == "submit":
        missing = _join_names(sorted(set(round_record.selected) - set(round_record.submitted)))
        message = f"Round {round_record.round_number} is waiting for clients {missing}."
        if obstacle := find_closing_obstacle(job, round_record):
            return f"{message} {obstacle}"
        if round_record.close_votes:
            others = _join_names(member for member in job.active_members if member not in round_record.close_votes)
            return f"{message} It also goes on once enough of {others} vote to close it."
        return f"{message} It goes on without them once a quorum of aggregators has reached its own deadline."
    voters = round_record.ballots if round_record.phase == "permit" else round_record.attestations
    if absent := _join_names(member for member in job.active_members if member not in voters):
        if round_record.round_number == 0:
            return f"The job is waiting for {absent} to {'seal the pool' if job.proposal.pool.enabled else 'open it'}."
        return f"Round {round_record.round_number} is waiting for {absent} to {round_record.phase}."
    if round_record.phase == "permit":
        return f"Round {round_record.round_number} is waiting for a quorum to freeze its ballots."
    return f"Round {round_record.round_number} cannot go on: no {job.quorum} organisations agree on its result."


def _join_names(names: Iterable[object]) -> str:
    return ", ".join(map(str, names))


def describe_blocked_step(contract: Contract, status: JobStatus) -> str:
    """Return `describe_status`, or the step that blocks a secret-shared round. This may cost one query.

    The steps of a secret-shared round lie within the contract's phases, so the status alone does not show them.
    """
    job, round_record = status.job, status.round_record
    if not round_record or job.phase != "running" or round_record.phase == "submit":
        return describe_status(status)
    reveals = contract.get_reveals(round_record.round_number)
    completed_steps: list[tuple[str, Collection[str]]] = [
        (f"open the {step}", reveals[step]) for step in (REVEAL_STEPS if round_record.round_number else ("key",))
    ]
    if round_record.round_number:
        completed_steps.insert(0, ("permit", round_record.ballots))
    for step, names in completed_steps if any(reveals.values()) else ():
        if absent := ", ".join(name for name in job.members if name not in names):
            message = f"Round {round_record.round_number} is waiting for {absent} to {step}."
            return f"{message} A secret-shared job needs all three."
    return describe_status(status)
