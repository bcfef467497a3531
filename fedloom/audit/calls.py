"""The job's chaincode calls, as their callers signed them.

The audit counts votes from these calls, never from the state that peers endorsed, so a majority of peers cannot vote in
another organisation's name. It also requires that state to match: each call writes its caller's own key, once, and no
other transaction writes to the job.
"""

import json
import re
import sqlite3
from collections import defaultdict
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from fedloom.audit.bundle import format_block_location
from fedloom.audit.channel_replay import parse_invocation
from fedloom.audit.errors import AuditError, require_true
from fedloom.ledger.profile import CHAINCODE, MAIN_CHANNEL, POOL_CHANNEL
from fedloom.ledger.records import ChunkDescriptor
from fedloom.ledger.validation import ValidationResult, Version

OptionalDigest = Annotated[str, Field(pattern=r"^([0-9a-f]{64})?$")]
OUTCOME_FIELDS = ("previous_model_digest", "permitted", "model_digest", "report_digest", "next_selected", "pool_digest")
"""The fields of a `SignedCall` on which attestations must agree."""

_ROLE_BY_UNITS = {("admin",): "admin", ("aggregator", "client"): "aggregator", ("client", "node"): "node"}


class CallRule(NamedTuple):
    """Who may call a chaincode function, and what the call must write."""

    roles: str
    """The permitted roles, separated by spaces."""
    key_templates: str
    """The keys that the call writes, separated by spaces. A key that ends in "?" is optional."""
    stored_fields: tuple[str, ...] = ()
    """The fields of the `SignedCall` that the first key's value repeats."""
    allowed_after_leaving: bool = False


CALL_RULES = {
    MAIN_CHANNEL: {
        "Propose": CallRule("admin", "job/{job} settings/{job}"),
        "Approve": CallRule("admin", "approval/{job}/{organisation}"),
        "Decline": CallRule("admin", "decline/{job}/{organisation}"),
        "VoteStart": CallRule("admin", "start/{job}/{organisation}"),
        "Start": CallRule("admin aggregator", "lineup/{job}"),
        "Cancel": CallRule("admin", "cancel/{job}/{organisation}"),
        "Leave": CallRule("admin", "leave/{job}/{organisation}"),
        "Submit": CallRule("node", "submission/{job}/{round_number}/{client_index}", ("update_digest", "sample_count")),
        "Report": CallRule("node", "report/{job}/{round_number}/{client_index}"),
        "Close": CallRule("aggregator", "close/{job}/{round_number}/{organisation}"),
        "Permit": CallRule("aggregator", "ballot/{job}/{round_number}/{organisation}", ("refused",)),
        "Freeze": CallRule("aggregator", "freeze/{job}/{round_number}/{organisation}"),
        "Attest": CallRule(
            "aggregator",
            "attestation/{job}/{round_number}/{organisation} reached/{job}/{organisation}?",
            OUTCOME_FIELDS,
        ),
        "Open": CallRule("aggregator", "opening/{job}/{round_number}/{step}/{organisation}", ("value",)),
        "Measure": CallRule("aggregator", "measure/{job}/{round_number}/{organisation}"),
        "Discard": CallRule("aggregator", "discard/{job}/{round_number}/{organisation}", allowed_after_leaving=True),
    },
    # The two channels have no common order, so a call here cannot be shown to precede or follow a `Leave`.
    POOL_CHANNEL: {
        "Offer": CallRule("node", "share/{job}/{client_index}", ("sample_count", "chunks"), allowed_after_leaving=True),
        "Give": CallRule("node", "chunk/{job}/{client_index}/{chunk_index}", allowed_after_leaving=True),
        "VoteShares": CallRule("aggregator", "ballot/{job}/0/{organisation}", ("refused",), allowed_after_leaving=True),
        "FreezeShares": CallRule("aggregator", "freeze/{job}/0/{organisation}", allowed_after_leaving=True),
        "Purge": CallRule("admin aggregator", "purge/{job}/{client_index}", allowed_after_leaving=True),
    },
}


class CallArguments(BaseModel):
    """The arguments of every chaincode function but `Propose`. As in the chaincode, an omitted one is zero or empty.

    Only the ledger's spelling of a key, which is its alias, is accepted: the chaincode ignores any other.
    """

    model_config = ConfigDict(serialize_by_alias=True)

    round_number: int = Field(0, alias="round", ge=0, lt=2**31)
    client_index: int = Field(0, alias="seat")
    chunk_index: int = Field(0, alias="index")
    node_names: list[str] = Field([], alias="nodes")
    reason: str = ""
    update_digest: OptionalDigest = Field("", alias="digest")
    step: str = ""
    value: OptionalDigest = ""
    sample_count: int = Field(0, alias="samples")
    refused: dict[int, str] = {}
    tested: bool = False
    previous_model_digest: OptionalDigest = Field("", alias="previous")
    permitted: list[int] = []
    model_digest: OptionalDigest = Field("", alias="model")
    report_digest: OptionalDigest = Field("", alias="verdicts")
    next_selected: list[int] = Field([], alias="next")
    pool_digest: OptionalDigest = Field("", alias="pool")
    target_reached: bool = Field(False, alias="reached")
    chunks: list[ChunkDescriptor] = []
    refusal: str = ""
    accepted: list[int] = []


class SignedCall(CallArguments):
    """A call's arguments, with its caller and its position on the ledger."""

    channel: str
    position: Version
    function: str
    organisation: str
    caller_name: str
    role: str
    timestamp_seconds: int
    private_data_digests: list[str]
    """The digests of the private data that the call wrote."""

    @property
    def location(self) -> str:
        """The location that an `AuditError` gives for this call."""
        block = format_block_location(self.channel, self.position.block_number)
        round_suffix = f" of round {self.round_number}" if self.round_number else ""
        return f"{block}, {self.organisation}'s {self.function}{round_suffix}"


class JobTransaction(NamedTuple):
    """A valid transaction that wrote to the job: its call, the call's parsed JSON, and its public writes by key."""

    call: SignedCall
    raw_arguments: dict[str, Any]
    writes: dict[str, Any]


def parse_job_transaction(
    job_name: str, channel: str, position: Version, result: ValidationResult
) -> JobTransaction | None:
    """Parse a valid transaction. Return None if it writes nothing to `job_name`: a channel holds other jobs too."""
    chaincode_writes = {key: value for key, value in result.effects.writes.items() if key.namespace == CHAINCODE}
    public_writes = {key.name.decode(): value for key, value in chaincode_writes.items() if not key.collection}
    if not (request := result.request) or not any(key.split("/")[1:2] == [job_name] for key in public_writes):
        return None
    # Check 5: the write comes from a chaincode call that was signed for this job, in a role that may make it.
    location = f"{format_block_location(channel, position.block_number)}, transaction {position.transaction_index}"
    function, content = parse_invocation(request)
    reason = f"it changes the job by {function!r:.40}, which this release lacks"
    require_true(function in CALL_RULES[channel], location, reason)
    creator = request.creator
    try:
        raw_arguments = _parse_json(content)
        writes = {key: _parse_json(value or b"null") for key, value in public_writes.items()}
        context = {
            "channel": channel,
            "position": position,
            "function": function,
            "organisation": creator.organisation,
            "caller_name": creator.name,
            "role": _ROLE_BY_UNITS.get(tuple(sorted(creator.units)), "stranger"),
            "timestamp_seconds": request.timestamp_seconds,
            "private_data_digests": [
                value.hex() for key, value in chaincode_writes.items() if key.collection and value
            ],
        }
        call = SignedCall.model_validate(context if function == "Propose" else raw_arguments | context)
        is_for_job = raw_arguments.get("job") == job_name
        require_true(is_for_job, call.location, "it changes the job, but was signed for another")
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise AuditError(location, "it changes the job, but is no call of the contract") from None
    allowed_roles = CALL_RULES[channel][function].roles.split()
    require_true(call.role in allowed_roles, call.location, f"its caller's role is {call.role}")
    return JobTransaction(call, raw_arguments, writes)


def _parse_json(content: bytes) -> Any:
    """Parse JSON as Go does, which reads an unpaired surrogate as the replacement character."""
    value = json.loads(content)
    if re.search(rb"\\u[dD]", content):
        return json.loads(re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False)))
    return value


class CallIndex:
    """One job's calls by channel and round, kept in `database` so that memory does not grow with the rounds."""

    def __init__(self, job_name: str, database: sqlite3.Connection) -> None:
        self._job_name, self._database = job_name, database
        database.executescript(
            "CREATE TABLE calls (channel, round_number, call); CREATE INDEX rounds ON calls (channel, round_number);"
            "CREATE TABLE keys (channel, name, PRIMARY KEY (channel, name)) WITHOUT ROWID;"
        )

    def add_call(self, call: SignedCall, writes: dict[str, Any]) -> None:
        """Store `call`, after verifying that `writes` are what its `CallRule` prescribes."""
        # Check 5: the call wrote what its caller signed, under the caller's own keys, for the first time.
        rule, location = CALL_RULES[call.channel][call.function], call.location
        keys = rule.key_templates.format(job=self._job_name, **dict(call)).split()
        required_keys, allowed_keys = {key for key in keys if key[-1] != "?"}, {key.removesuffix("?") for key in keys}
        has_own_keys = required_keys <= writes.keys() <= allowed_keys and None not in writes.values()
        require_true(has_own_keys, location, "the peers recorded it under other keys than its caller's")
        signed, stored = call.model_dump(mode="json", include=set(rule.stored_fields)), writes[keys[0]]
        is_equal = all(isinstance(stored, dict) and stored.get(field) == signed[field] for field in signed)
        require_true(is_equal, location, "the peers recorded something else than its caller signed")
        for key in writes:
            is_new = self._database.execute("INSERT OR IGNORE INTO keys VALUES (?, ?)", (call.channel, key)).rowcount
            require_true(is_new or call.function == "Purge", location, "it replaces what was already on the ledger")
        row = (call.channel, call.round_number, call.model_dump_json(exclude_defaults=True))
        self._database.execute("INSERT INTO calls VALUES (?, ?, ?)", row)

    def get_calls(self, round_number: int, channel: str = MAIN_CHANNEL) -> dict[str, list[SignedCall]]:
        """Return a round's calls by function, in ledger order. Calls about the whole job are in round 0."""
        query = "SELECT call FROM calls WHERE channel = ? AND round_number = ? ORDER BY rowid"
        calls = defaultdict(list)
        for (call_json,) in self._database.execute(query, (channel, round_number)):
            call = SignedCall.model_validate_json(call_json)
            calls[call.function].append(call)
        return calls

    def get_last_round_number(self) -> int:
        """Return the highest round number that any call names."""
        return self._database.execute("SELECT max(round_number) FROM calls").fetchone()[0] or 0
