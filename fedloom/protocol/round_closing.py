"""The condition under which an aggregator may vote to close a round without the missing updates."""

from collections import Counter

from fedloom.aggregation.participation import find_gained_majority
from fedloom.ledger.records import JobRecord, RoundRecord


def find_closing_obstacle(job: JobRecord, round_record: RoundRecord) -> str | None:
    """Return why the round cannot close on the updates that it has, whatever the time, or None if it can.

    The proposer chooses `min_updates` and how long honest training takes, and its own nodes can skip the training. So a
    round does not close on a minority of its clients if that gives an organisation a majority that it lacks among all.
    """
    update_count, min_updates = len(round_record.submitted), job.proposal.min_updates
    if update_count < min_updates:
        return f"It cannot go on with {update_count} updates: it needs {min_updates}."
    organisations = [invitation.name for invitation in job.proposal.organisations for _ in range(invitation.node_count)]
    selected = [organisations[index] for index in round_record.selected if organisations[index] not in job.departed]
    submitted_counts = Counter(organisations[index] for index in round_record.submitted)
    if (leader := find_gained_majority(Counter(selected), submitted_counts)) and 2 * update_count < len(selected):
        return f"It cannot go on with {update_count} of {len(selected)} updates, because {leader} sent most of them."
    return None
