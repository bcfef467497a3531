"""The terminal output and exit code of an audit, from its JSON. `fedloom audit` and `fedloom jobs audit` share them."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from fedloom.common.errors import JobError
from fedloom_cli.printing import escape_unprintable

RequireVerifiedOption = Annotated[
    bool, typer.Option("--require-verified", help="Exit with 1 if the audit is incomplete, not only if it failed.")
]

_SECTION_TITLES = {"missing": "Missing", "findings": "Findings", "proved": "Proved", "unproved": "Not proved"}


def print_audit(audit: Mapping[str, Any]) -> None:
    """Print an audit's status, statements and digests. The status is repeated after the statements."""
    lines = [f"Audit of job {audit['job'] or '?'}: {audit['status']}"]
    for key, title in _SECTION_TITLES.items():
        lines += ["", f"{title}:", *(f"  - {statement}" for statement in audit[key])] if audit[key] else []
    values = {
        "Roots' fingerprint": audit["fingerprint"],
        "Head": audit["head"],
        "Model": audit["passed"] and audit["model"],
        "Status": audit["summary"],
    }
    lines += ["", *(f"{name}: {value}" for name, value in values.items() if value)]
    print(*map(escape_unprintable, lines), sep="\n")


def check_audit_status(audit: Mapping[str, Any], require_verified: bool = False) -> None:
    """Raise JobError if the audit failed, or if it is incomplete and `require_verified` is set."""
    if audit["status"] == "failed":
        raise JobError(f"The audit failed. {escape_unprintable(audit['failure'])}")
    if require_verified and audit["status"] != "verified":
        missing = escape_unprintable(" ".join(audit["missing"]))
        raise JobError(f"The audit is incomplete, and --require-verified is set. Missing: {missing}")
