"""The life cycle of a job: its proposal, start and termination, and whether each caller was a participant."""

from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from fedloom.audit.calls import CALL_RULES, CallIndex, JobTransaction, SignedCall
from fedloom.audit.errors import AuditError, require_true
from fedloom.ledger.records import JobProposal, Participant
from fedloom.ledger.validation import Version

_PRE_START_FUNCTIONS = ("Approve", "Decline", "VoteStart", "Start")


class JobHistory:
    """The state of a job, built from its transactions in ledger order. The first must be its proposal."""

    def __init__(self, first_transaction: JobTransaction, calls: CallIndex) -> None:
        call, raw_arguments, writes = first_transaction
        require_true(call.function == "Propose", call.location, "it comes before the job's proposal")
        calls.add_call(call, writes)
        try:
            self.proposal = _parse_proposal({"purpose": ""} | raw_arguments)
            job_name = self.proposal.job_name
            stored = _parse_proposal(
                writes[f"job/{job_name}"]["proposal"] | {"settings": writes[f"settings/{job_name}"]}
            )
        except (ValidationError, TypeError, KeyError):
            raise AuditError(call.location, "it is not a whole proposal") from None
        require_true(stored == self.proposal, call.location, "the peers recorded another job spec than was proposed")
        self.propose_call, self.calls = call, calls
        self.invited = [invitation.name for invitation in self.proposal.organisations]
        self.quorum = len(self.invited) // 2 + 1
        self.members: list[str] = []
        """The organisations that the job started with. It is empty until the start."""
        self.participants: list[Participant] = []
        self._departed: set[str] = set()
        self._target_votes: dict[str, Version] = {}
        """The position at which each member first attested that the target accuracy was reached."""
        self._client_indices: dict[tuple[str, str], int] = {}
        """By organisation and node name."""

    def apply_transaction(self, transaction: JobTransaction) -> None:
        """Verify that the caller may make this call in the job's current phase, and record the call."""
        # Check 5: the caller is an invited organisation or, after the start, a member or one of its nodes.
        call = transaction.call
        organisation, location = call.organisation, call.location
        require_true(organisation in self.invited, location, "its organisation was not invited")
        if call.function in _PRE_START_FUNCTIONS:
            require_true(not self.members, location, "the job had already started")
        elif self.members or call.function != "Cancel":
            require_true(organisation in self.members, location, "its organisation was no member of the started job")
            may_call = (
                organisation not in self._departed or CALL_RULES[call.channel][call.function].allowed_after_leaving
            )
            require_true(may_call, location, "its organisation had left the job")
        if call.role == "node":
            node = organisation, call.caller_name
            require_true(node in self._client_indices, location, "its node has no client index")
            call.client_index = self._client_indices[node]
        self.calls.add_call(call, transaction.writes)
        if call.function == "Start":
            self._start_job(call, *transaction.writes.values())
        elif call.function == "Leave":
            self._departed.add(organisation)
        elif call.function == "Attest" and call.target_reached:
            self._target_votes.setdefault(organisation, call.position)

    def find_early_terminations(self) -> dict[str, Version]:
        """Return each termination reason that applies, except the round limit, with the position from which it does."""
        calls = self.calls.get_calls(0)
        withdrawals, voters = (calls["Leave"], self.members) if self.members else (calls["Decline"], self.invited)
        positions = {
            "cancelled": find_nth_position((call.position for call in calls["Cancel"]), self.quorum),
            "abandoned": find_nth_position((call.position for call in withdrawals), len(voters) - self.quorum + 1),
            "target": find_nth_position(self._target_votes.values(), self.quorum),
        }
        return {reason: position for reason, position in positions.items() if position}

    def _start_job(self, call: SignedCall, stored_participants: Any) -> None:
        # Check 5: all invited organisations approved or a quorum voted to start, and the approvals name the nodes.
        calls = self.calls.get_calls(0)
        approvals = {approval.organisation: approval.node_names for approval in calls["Approve"]}
        start_voters = {vote.organisation for vote in calls["VoteStart"]} & approvals.keys()
        pending = ", ".join(name for name in self.invited if name not in approvals)
        reason = f"{pending} had not approved the job, and no quorum had voted to start it all the same"
        require_true(not pending or len(start_voters) >= self.quorum, call.location, reason)
        first_index = 0
        for invitation in self.proposal.organisations:
            node_names = approvals.get(invitation.name, [])
            reason = f"{invitation.name} entered more nodes than it was invited to"
            require_true(len(node_names) <= invitation.node_count, call.location, reason)
            self.participants += [
                Participant(client_index=client_index, organisation=invitation.name, name=node_name)
                for client_index, node_name in enumerate(node_names, first_index)
            ]
            first_index += invitation.node_count
        self.members = [name for name in self.invited if name in approvals]
        self._client_indices = {(node.organisation, node.name): node.client_index for node in self.participants}
        expected = {"members": self.members, "roster": [node.model_dump() for node in self.participants]}
        reason = "the peers recorded other members or nodes than the approvals name"
        require_true(stored_participants == expected, call.location, reason)


def find_nth_position(positions: Iterable[Version], count: int) -> Version | None:
    """Return the `count`-th of `positions` in ledger order, counting from 1, or None if there are fewer."""
    return next(iter(sorted(positions)[count - 1 : count]), None)


def _parse_proposal(values: Any) -> JobProposal:
    """Accept only the ledger's spelling of each key, as the chaincode does."""
    return JobProposal.model_validate(values, by_alias=True, by_name=False)
