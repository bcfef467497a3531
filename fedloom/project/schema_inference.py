"""Inferring a draft schema from a table, for its owner to review."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedloom.common.config import validate_settings
from fedloom.common.errors import UserError
from fedloom.common.formatting import format_list
from fedloom.data.cell_parser import CellParser, ParsedValue, parse_schema_value
from fedloom.data.column_access import is_likely_identifier
from fedloom.data.table_reader import read_table
from fedloom.job.table import TableSchema, normalise_text

_MAX_NUMERIC_CATEGORIES, _MAX_TEXT_CATEGORIES = 10, 100


def infer_table_schema(path: Path, label: str, columns: Sequence[str]) -> tuple[TableSchema, list[str]]:
    """Infer the schema of the table at `path`, and return it with warnings for the table's owner.

    `label` is the label column, and `columns` names the columns of a file without a header. The warnings name the
    excluded columns, likely identifiers, and the categories that occur in only one row.
    """
    if columns and normalise_text(label) not in map(normalise_text, columns):
        raise UserError(f"--columns lacks the label {label!r}. List every column of the file, in order.")
    raw_table = read_table(path, columns or [label], [columns] if columns else [])
    names = [name for name in raw_table.column_names if name]
    parser = CellParser(raw_table, names)
    missing_values = set(map(parse_schema_value, ("", *TableSchema.model_fields["missing"].default)))
    features, warnings = {}, []
    for name in names:
        value_by_cell = parser.parse_column(name)
        cell_by_value = {
            value: cell.strip() for cell, value in reversed(value_by_cell.items()) if value not in missing_values
        }
        number_count = sum(isinstance(value, float) for value in cell_by_value)
        if max(_MAX_NUMERIC_CATEGORIES, len(cell_by_value) / 2) < number_count < len(cell_by_value):
            text_cell = next(
                cell for cell, value in value_by_cell.items() if value in cell_by_value and isinstance(value, str)
            )
            raise raw_table.build_cell_error(
                name, text_cell, "is not a number, unlike the rest of the column. Correct it, or empty the cell."
            )
        column = _infer_column(cell_by_value, len(raw_table.line_numbers))
        if isinstance(column, dict):
            features[name] = column
            if normalise_text(name) != normalise_text(label) and is_likely_identifier(raw_table, name):
                warnings.append(
                    f"{name!r} differs in every row. If it identifies a person, remove it from the features and from "
                    "allowed_columns."
                )
            if "categories" in column and (
                singletons := _find_singleton_categories(raw_table.get_column(name), value_by_cell, cell_by_value)
            ):
                warnings.append(
                    f"{name!r} has {format_list(singletons, 5)} in only one row. If that is a typo, correct it."
                )
        elif normalise_text(name) == normalise_text(label):
            raise UserError(f"{path}: the column {name!r} cannot be the label: {column}. Choose another --label.")
        else:
            warnings.append(f"{name!r} is left out: {column}.")
    name = next(name for name in features if normalise_text(name) == normalise_text(label))
    schema = {"label": {"column": name, **features.pop(name)}, "features": features, "columns": columns}
    return validate_settings(TableSchema, schema, f"The schema suggested for {path}"), warnings


def _find_singleton_categories(
    cells: Sequence[str], value_by_cell: dict[str, ParsedValue], cell_by_value: dict[ParsedValue, str]
) -> list[str]:
    counts = Counter(map(value_by_cell.__getitem__, cells))
    return [repr(cell) for value, cell in cell_by_value.items() if counts[value] == 1]


def _infer_column(cell_by_value: dict[ParsedValue, str], row_count: int) -> dict[str, Any] | str:
    """Return a column's schema settings, or the reason to exclude it. `cell_by_value` has its distinct values."""
    numbers = [value for value in cell_by_value if isinstance(value, float)]
    all_integers = all(number.is_integer() for number in numbers)
    if len(cell_by_value) < 2:
        return "it has fewer than two different values"
    if len(numbers) < len(cell_by_value):
        if len(cell_by_value) > min(_MAX_TEXT_CATEGORIES, max(_MAX_NUMERIC_CATEGORIES, row_count / 2)):
            return "it looks like names or free text"
        return {"categories": sorted(cell_by_value.values(), key=normalise_text)}
    if all_integers and len(numbers) <= _MAX_NUMERIC_CATEGORIES:
        return {"categories": sorted(map(int, numbers))}
    low, high = min(numbers), max(numbers)
    if all_integers and len(numbers) == row_count == high - low + 1:
        return "it looks like a row identifier"
    return {"range": _round_outwards(low, high)}


def _round_outwards(low: float, high: float) -> tuple[float, float]:
    """Widen a range to round numbers: all members see the schema, and the exact extremes are individuals' values."""
    digits = -math.floor(math.log10((high - low) / 2))
    step = 10.0**-digits
    return round(math.floor(low / step) * step, digits), round(math.ceil(high / step) * step, digits)
