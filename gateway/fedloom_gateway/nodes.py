"""Node health. Nodes listen on no port, so it is derived from the final rounds."""

from typing import Literal

from pydantic import Field

from fedloom.ledger.records import JobRecord, Participant
from fedloom_gateway.rounds import RoundStatistics
from fedloom_gateway.schemas import ResponseModel


class NodeHealth(ResponseModel):
    """A node's state in the last round that selected it, and its counts over all final rounds.

    `suspect` means many consecutive rejections. `flags` maps a layer's index to the number of rounds in which the
    defence flagged it.
    """

    client_index: int = Field(alias="seat")
    organisation: str
    name: str
    state: Literal["new", "healthy", "rejected", "suspect", "silent", "left"]
    note: str
    accepted_count: int = Field(alias="accepted")
    rejected_count: int = Field(alias="rejected")
    missed_count: int = Field(alias="missed")
    flag_counts: dict[int, int] = Field(alias="flags")


def build_node_health(participant: Participant, job_record: JobRecord, statistics: RoundStatistics) -> NodeHealth:
    """Return the health of `participant` from its job's record and round statistics."""
    client_index = participant.client_index
    _, state, note = statistics.latest_states.get(client_index, (0, "new", "It is in no final round yet."))
    if participant.organisation in job_record.departed:
        state, note = "left", f"{participant.organisation} has left the job."
    elif state == "rejected" and (warning := statistics.rejection_tracker.flagged.get(str(client_index))):
        state, note = "suspect", f"It was {warning}"
    return NodeHealth(
        client_index=client_index,
        organisation=participant.organisation,
        name=participant.name,
        state=state,
        note=note,
        accepted_count=statistics.accepted[client_index],
        rejected_count=statistics.rejected[client_index],
        missed_count=statistics.missed[client_index],
        flag_counts=dict(statistics.flags.get(client_index, {})),
    )
