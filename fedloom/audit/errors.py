"""The error that a failed audit check raises."""


class AuditError(Exception):
    """A failed check. Its message, "LOCATION: REASON.", becomes the `failure` in the audit's JSON."""

    def __init__(self, location: object, reason: object) -> None:
        super().__init__(f"{location}: {str(reason).removesuffix('.')}.")


def require_true(condition: object, location: object, reason: str) -> None:
    """Raise `AuditError(location, reason)` unless `condition` is true."""
    if not condition:
        raise AuditError(location, reason)
