"""CSV output that is protected against formula injection."""

import csv
import io
from collections.abc import Iterable


def encode_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """Encode `rows` as UTF-8 CSV, escaping strings that a spreadsheet would evaluate."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue().encode(errors="replace")


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and (
        value.lstrip().startswith(("=", "+", "-", "@")) or value[:1] in ("\t", "\r")
    )
    return f"'{value}" if is_formula else value
