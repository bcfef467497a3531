"""Parsing table cells as numbers, with a decimal point or a decimal comma, or else as normalised text."""

import re
from collections.abc import Iterable
from functools import cached_property

from fedloom.data.table_reader import RawTable
from fedloom.job.table import CategoryValue, normalise_text

ParsedValue = float | str

_DIGIT_GROUP_SEPARATOR = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")
_DECIMAL_POINT_NUMBER = re.compile(r"[+-]?(?=\.?\d)([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d*)(\.\d*)?([eE][+-]?\d+)?")
_SWAP_POINT_AND_COMMA = str.maketrans(",.", ".,")
_SIMPLE_NUMBER_PATTERNS = {
    separator: re.compile(rf"-?[0-9]++(?:{re.escape(separator)}[0-9]++)?") for separator in (".", ",", "")
}
"""By decimal separator, the fast path for plain numbers, which need no test of the other separator."""


class CellParser:
    """Parses the cells of one table.

    An ambiguous number, such as 1,234 or 1.234, uses the decimal separator of the other numbers in the file. If that
    cannot be determined, it is an error.
    """

    def __init__(self, raw_table: RawTable, column_names: list[str]) -> None:
        self._raw_table, self._column_names = raw_table, column_names

    def parse_column(self, name: str) -> dict[str, ParsedValue]:
        """Parse each distinct cell of the column `name`. The keys are in order of first occurrence."""
        match_simple_number = _SIMPLE_NUMBER_PATTERNS[self._decimal_separator].fullmatch
        return {
            cell: float(cell.replace(",", ".")) if match_simple_number(cell) else self._parse_cell(name, cell)
            for cell in dict.fromkeys(self._raw_table.get_column(name))
        }

    def _parse_cell(self, name: str, cell: str) -> ParsedValue:
        with_point, with_comma = _parse_with_both_separators(cell)
        if with_point is None or with_comma is None or with_point == with_comma:
            return next(value for value in (with_point, with_comma, normalise_text(cell)) if value is not None)
        if self._decimal_separator == ",":
            return with_comma
        if self._decimal_separator == "." and ("." in cell or self._unambiguous_separators):
            return with_point
        raise self._raw_table.build_cell_error(
            name,
            cell,
            f"may be {with_point:g} or {with_comma:g}. Write it with no thousands separator, or with 4 decimals.",
        )

    @cached_property
    def _decimal_separator(self) -> str:
        """The file's decimal separator, or an empty string if the file uses both or gives no evidence."""
        if not self._unambiguous_separators:
            return "." if self._raw_table.default_decimal_point else ""
        return min(self._unambiguous_separators) if len(self._unambiguous_separators) == 1 else ""

    @cached_property
    def _unambiguous_separators(self) -> set[str]:
        """The decimal separators of the numbers that are valid with only one separator."""
        return {
            separator
            for separator in ".,"
            if any(_has_unambiguous_number(separator, self._raw_table.get_column(name)) for name in self._column_names)
        }


def parse_schema_value(value: CategoryValue) -> ParsedValue:
    """Parse a schema's category or missing-value marker, for comparison with parsed cells."""
    number = _parse_number(str(value))
    return normalise_text(value) if number is None else number


def _has_unambiguous_number(separator: str, cells: Iterable[str]) -> bool:
    """Return True if one of `cells` is a valid number with `separator` but not with the other decimal separator."""
    other_separator = separator.translate(_SWAP_POINT_AND_COMMA)
    values = (
        _parse_with_both_separators(cell)
        for cell in cells
        if separator in cell or (other_separator in cell and cell.count(other_separator) > 1)
    )
    return any(
        (with_point is None, with_comma is None) == (separator == ",", separator == ".")
        for with_point, with_comma in values
    )


def _parse_with_both_separators(cell: str) -> tuple[float | None, float | None]:
    """Return the value of `cell` with a decimal point and with a decimal comma; None where it is invalid."""
    text = _DIGIT_GROUP_SEPARATOR.sub("", cell.strip().replace("−", "-"))
    return _parse_number(text), _parse_number(text.translate(_SWAP_POINT_AND_COMMA))


def _parse_number(text: str) -> float | None:
    return float(text.replace(",", "")) if _DECIMAL_POINT_NUMBER.fullmatch(text) else None
