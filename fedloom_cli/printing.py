"""Prints a gateway's responses as plain text. Text from other members is never interpreted as markup or escapes."""

import json
from collections.abc import Iterable, Sequence
from typing import Any


def escape_unprintable(value: object) -> str:
    """Return `str(value)` with each unprintable character as its Python escape, so it cannot control the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. No value is wrapped or truncated, so a script can parse them."""
    lines = [list(map(escape_unprintable, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(value.ljust(width) for value, width in zip(line, widths, strict=True)).rstrip())


def describe_job_state(job: Any) -> str:
    """Return the state of a job from the REST API: "awaits you", "finished", its termination reason, or its phase."""
    if "decline" in job["actions"]:
        return "awaits you"
    return "finished" if job["ending"] in ("rounds", "target") else str(job["ending"] or job["phase"])


def print_json(response: Any) -> None:
    """Print `response` as indented JSON."""
    print(json.dumps(response, indent=2))


def print_job(job: Any, as_json: bool, *, in_full: bool = False) -> None:
    """Print a job from the REST API: its state, its warnings or its whole description, and each response to it."""
    from fedloom.protocol.description_format import JobDescription, wrap_text

    if as_json:
        return print_json(job)
    progress = f"{job['final_rounds']}/{job['rounds']} rounds"
    lines = [f"{job['name']}, proposed by {job['proposer']}: {describe_job_state(job)}, {progress}"]
    lines += [*wrap_text(escape_unprintable(job["purpose"]), "Its stated purpose: "), ""]
    if error := job["unreadable"] or job["unapprovable"]:
        lines += [*wrap_text(escape_unprintable(error), "It cannot be approved. "), ""]
    if job["asks"]:
        description = JobDescription.model_validate(job["asks"]["description"])
        lines += [*description.format_lines(), ""] if in_full else description.format_warnings()
    print(*map(escape_unprintable, lines), sep="\n")
    rows = [
        (
            organisation["name"],
            organisation["answer"],
            f"{len(organisation['nodes'])} of {organisation['seats']}",
            "start " * organisation["votes_to_start"] + "cancel" * (organisation["votes_to_cancel"] is not None),
            organisation["reason"] or organisation["votes_to_cancel"] or "",
        )
        for organisation in job["organisations"]
    ]
    print_table(("Organisation", "Answer", "Nodes", "Votes to", "Reason"), rows)
    if job["waiting"]:
        print(f"\n{escape_unprintable(job['waiting'])}")
