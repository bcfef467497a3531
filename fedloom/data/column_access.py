"""Restricting a job to the columns that a table's owner allows.

The errors here name local files and columns. They are for the owner's terminal or log, never for the ledger.
"""

import re
from contextlib import suppress
from typing import Any

from fedloom.common.errors import UserError
from fedloom.common.formatting import format_list
from fedloom.common.inline_toml import format_inline_toml
from fedloom.data.cell_parser import parse_schema_value
from fedloom.data.table_reader import MissingHeaderError, RawTable, read_table
from fedloom.job.source import DataSource
from fedloom.job.table import TableSchema, normalise_text

_MIN_ROWS_FOR_IDENTIFIER = 10
_FRACTIONAL_NUMBER = re.compile(r"[+-]?\d*[.,]\d+")


def require_allowed_columns(source: DataSource, table: TableSchema | None, key: str = "") -> None:
    """Raise `UserError` if `source` is a table without `allowed_columns`, or if `table` names any other column.

    `table` is the job's schema, if a job is known. `key` is the source's key in the configuration file.
    """
    if source.allowed_columns is None:
        if source.is_table:
            raise UserError(
                f"The table {source} has no allowed_columns, so a job could read any column. "
                f"{_suggest_source(source, table, key)}"
            )
        return
    allowed_names = set(map(normalise_text, source.allowed_columns))
    if table and (refused := [name for name in table.used_columns if normalise_text(name) not in allowed_names]):
        raise UserError(
            f"The job names columns that are not in the allowed_columns of {source}: "
            f"{format_list([f'{name!r:.60}' for name in refused])}. Decline or leave the job, or add them to "
            "allowed_columns if its members may learn their values."
        )


def read_allowed_table(source: DataSource, table: TableSchema) -> RawTable:
    """Read the table `source` for a job with the schema `table`, which may name only allowed columns.

    The source alone determines the header and the rows. With the job's `columns`, a proposer could give a forbidden
    column the name of an allowed one.
    """
    require_allowed_columns(source, table)
    assert source.path
    allowed_columns, column_order = source.allowed_columns or (), source.columns
    if not column_order and list(map(normalise_text, table.columns)) == list(map(normalise_text, allowed_columns)):
        column_order = allowed_columns
    try:
        return read_table(source.path, table.used_columns, [column_order] if column_order else [], allowed_columns)
    except MissingHeaderError as error:
        raise UserError(
            f"{source} has no header that names the job's columns. If it has no header at all, check the order of its "
            f"columns, and add it beside allowed_columns: columns = {format_inline_toml(table.columns or ['…'])}"
        ) from error


def has_label_feature(source: DataSource, table: TableSchema) -> bool:
    """Return whether a feature of `table` is a label of `source`.

    Without `label_columns`, the labels are the last of `allowed_columns`, and the last allowed column in the file.
    """
    labels = list(source.label_columns)
    if not labels and source.allowed_columns:
        allowed_names = set(map(normalise_text, source.allowed_columns))
        file_names = read_allowed_table(source, table).column_names if source.is_table else []
        allowed_in_file_order = [name for name in file_names if normalise_text(name) in allowed_names]
        labels = [source.allowed_columns[-1], *allowed_in_file_order[-1:]]
    return not set(map(normalise_text, labels)).isdisjoint(map(normalise_text, table.features))


def _suggest_source(source: DataSource, table: TableSchema | None, key: str) -> str:
    """Return advice that ends with the line for `source`, which allows the job's columns or else the header's."""
    assert source.path
    names, identifiers = list(table.used_columns if table else ()), []
    column_order = source.columns or (table.columns if table else ())
    with suppress(UserError):
        raw_table = read_table(source.path, names, [column_order] if column_order else [])
        if not table and all(isinstance(parse_schema_value(name), str) for name in raw_table.column_names):
            names = list(filter(None, raw_table.column_names))
        identifiers = [name for name in (table.features if table else names) if is_likely_identifier(raw_table, name)]
    if not (allowed_columns := [name for name in names if name not in identifiers]):
        return 'Add allowed_columns = ["…"] to its source. `fedloom check CONFIG JOB` prints the line for a job.'
    values: dict[str, Any] = source.model_dump(mode="json", exclude_defaults=True) | {
        "path": str(source.path.absolute()),
        "allowed_columns": allowed_columns,
        "label_columns": source.label_columns or allowed_columns[-1:],
    }
    if column_order:
        values["columns"] = column_order
    line = (f"{key} = " if key else "") + format_inline_toml(values)
    omitted = f" Left out as likely identifiers: {format_list(list(map(repr, identifiers)))}." if identifiers else ""
    return (
        f"This line allows the {'job' if table else 'header'}'s columns.{omitted} Delete any that other members must "
        f"not learn, check that label_columns names your label, and use it: {line}"
    )


def is_likely_identifier(raw_table: RawTable, name: str) -> bool:
    """Return whether the column `name` has a different text or integer in every row."""
    cells = raw_table.get_column(name)
    is_unique = len(set(cells)) == len(cells) >= _MIN_ROWS_FOR_IDENTIFIER
    return is_unique and not any(map(_FRACTIONAL_NUMBER.fullmatch, cells))
