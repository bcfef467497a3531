"""The display of ballots' reasons, and the rejection reasons for which the node is not at fault."""

from fedloom.common.reasons import Reason, ReasonCode, decode_reason

UNREADABLE_SHARE_REASON = Reason(ReasonCode.UNREADABLE_SHARE)
TOO_FEW_NODES_REASON = Reason(ReasonCode.TOO_FEW_NODES)
BUDGET_SPENT_REASON = Reason(ReasonCode.BUDGET_SPENT)

UNCHANGED_MODEL_REASONS = (
    Reason(ReasonCode.SINGLE_ORGANISATION),
    Reason(ReasonCode.TOO_FEW_PERMITTED),
    Reason(ReasonCode.MAJORITY_BY_EXCLUSION),
)
"""A report gives one of these for every permitted update of a round that too few updates took part in."""

NO_FAULT_REASONS = (UNREADABLE_SHARE_REASON, TOO_FEW_NODES_REASON, BUDGET_SPENT_REASON, *UNCHANGED_MODEL_REASONS)


def describe_ballot_reason(reason: str) -> str:
    """Return the text of a reason in a ballot or a pool offer of any rules version.

    Version 1 stores text, and a dishonest organisation may store anything, so what is not a code is returned unchanged.
    """
    try:
        return str(decode_reason(reason))
    except ValueError:
        return reason
