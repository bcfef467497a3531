"""The errors of ledger calls."""

from fedloom.common.errors import JobError


class LedgerError(JobError):
    """A ledger call failed. `transaction_id` is empty if the call had none."""

    def __init__(self, message: str, transaction_id: str = "") -> None:
        super().__init__(message)
        self.transaction_id = transaction_id


class Refused(LedgerError):
    """The contract refused the call, with the message "`code`: `reason`". Nothing was written."""

    def __init__(self, message: str, transaction_id: str = "") -> None:
        super().__init__(message, transaction_id)
        self.code, _, self.reason = message.partition(": ")


class AccessDenied(LedgerError):
    """The caller's own peer does not accept its certificate, as after a revocation. A retry cannot succeed."""


class Unavailable(LedgerError):
    """No peer responded in time. A retry may succeed, and a transaction that was submitted may still commit."""


class Disagreement(Unavailable):
    """Endorsers returned different results for one proposal, as happens while one of them lacks the latest block."""


class RevocationPendingError(JobError):
    """A revocation is stored and will be retried, but the ledger has not confirmed it."""


class InvalidCommit(LedgerError):
    """The transaction is in a block but is invalid. `code` is its validation code, such as MVCC_READ_CONFLICT."""

    def __init__(self, code: str, transaction_id: str = "") -> None:
        super().__init__(code, transaction_id)
        self.code = code

    def __str__(self) -> str:
        return f"The ledger marked transaction {self.transaction_id} as invalid ({self.code})."
