"""Reading the cells of a CSV or Parquet table, tolerating the format variations of spreadsheet exports."""

import csv
import difflib
import hashlib
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from fedloom.common.errors import UserError
from fedloom.job.table import normalise_text
from fedloom.tensors.weights import Array

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 50

NumberedRow = tuple[int, list[str]]
"""The line number on which a row starts, and its cells."""


class MissingHeaderError(UserError):
    """No row of a table names any of the required columns."""


@dataclass(frozen=True)
class RawTable:
    """The unparsed cells of a table, by column."""

    path: Path
    column_names: list[str]
    columns: list[Sequence[str]]
    line_numbers: Sequence[int]
    """The line of the file on which each row starts."""
    default_decimal_point: bool
    """Whether the point in 1.234 is a decimal separator when no other number in the file decides it."""

    def get_column(self, name: str) -> Sequence[str]:
        """Return the cells of the column `name`, compared by `normalise_text`. Raise `UserError` if several match."""
        indices = self._indices_by_name[normalise_text(name)]
        if len(indices) > 1:
            raise UserError(f"{self.path} has {len(indices)} columns named {name!r:.60}. Rename all but one.")
        return self.columns[indices[0]]

    @cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, name in enumerate(self.column_names):
            indices[normalise_text(name)].append(index)
        return indices

    def hash_rows(self, rows: Array) -> Array:
        """Return the SHA-256 of all cells of each of `rows`. It does not depend on the order of the columns."""
        columns = [self.columns[index] for _, indices in sorted(self._indices_by_name.items()) for index in indices]
        contents = ("\0".join([column[row] for column in columns]).encode() for row in rows.tolist())
        return np.array([hashlib.sha256(content).digest() for content in contents], "S32")

    def build_cell_error(self, name: str, cell: str, problem: str) -> UserError:
        """Build an error that locates the first occurrence of `cell` in the column `name` and states `problem`."""
        row = self.line_numbers[self.get_column(name).index(cell)]
        return UserError(f"{self.path}, row {row}, column {name!r:.60}: {cell!r:.60} {problem}")


def read_table(
    path: Path,
    required_columns: Sequence[str],
    headerless_orders: Sequence[Sequence[str]] = (),
    header_names: Sequence[str] = (),
) -> RawTable:
    """Read the CSV or Parquet table at `path`, which must have `required_columns` and at least one row.

    `headerless_orders` are the column orders that a file without a header may have. The header is the row with the most
    of `header_names`, which default to `required_columns`.
    """
    try:
        content = path.read_bytes()
        raw_table = (
            _read_parquet(path, required_columns)
            if content[:4] == b"PAR1"
            else _read_csv(path, content, required_columns, headerless_orders, header_names or required_columns)
        )
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        row = content.count(b"\n", 0, error.start) + 1
        raise UserError(f'{path}, row {row}: this is not UTF-8 text. Save the table as "CSV UTF-8".') from error
    if not raw_table.line_numbers:
        raise UserError(f"{path} has no rows. Specify a table that has data.")
    return raw_table


def _read_parquet(path: Path, required_columns: Sequence[str]) -> RawTable:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(path).read()
        _require_columns(str(path), table.column_names, required_columns)
        scalar_columns = [
            index
            for index, field in enumerate(table.schema)
            if not field.type.num_fields and "binary" not in str(field.type)
        ]
        table = table.select(scalar_columns)
        columns = [column.cast(pyarrow.string()).fill_null("").to_pylist() for column in table.columns]
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} ({error}). Save the table again.") from error
    _require_columns(f"{path}, among its scalar columns", table.column_names, required_columns)
    return RawTable(path, table.column_names, columns, range(1, len(table) + 1), default_decimal_point=True)


def _read_csv(
    path: Path,
    content: bytes,
    required_columns: Sequence[str],
    headerless_orders: Sequence[Sequence[str]],
    header_names: Sequence[str],
) -> RawTable:
    """Detect the delimiter and the header row, and read the rows below the header."""
    text, expected_names = content.decode("utf-8-sig"), set(map(normalise_text, header_names))
    first_rows = {
        delimiter: list(islice(_iterate_rows(path, text, delimiter, strict=False), _HEADER_SEARCH_ROWS))
        for delimiter in _DELIMITERS
    }
    if not first_rows[","]:
        raise UserError(f"{path} is empty. Specify a table that has data.")

    def score_header(header: tuple[str, NumberedRow]) -> tuple[int, int]:
        """Rank a header candidate by its expected names, then by width. Without a match, any non-title row ties."""
        _, (_, cells) = header
        match_count = len(expected_names.intersection(map(normalise_text, cells)))
        non_empty_count = _count_non_empty(cells)
        return match_count, non_empty_count if match_count else non_empty_count > 1

    candidates = ((delimiter, row) for delimiter, rows in first_rows.items() for row in rows)
    best_header = max(sorted(candidates, key=lambda header: header[1][0]), key=score_header)  # The first wins a tie.
    delimiter, (header_line, names) = best_header
    if headerless_orders and 2 * score_header(best_header)[0] <= len(expected_names):
        layouts = ((delimiter, list(order)) for order in headerless_orders for delimiter in _DELIMITERS)
        delimiter, names = max(
            layouts, key=lambda layout: sum(_has_width(cells, len(layout[1])) for _, cells in first_rows[layout[0]])
        )
        header_line = (
            next((line_number for line_number, cells in first_rows[delimiter] if _count_non_empty(cells) > 1), 1) - 1
        )
    else:
        names = names[: max(index for index, name in enumerate(names) if name) + 1]
        _require_columns(f"{path}, row {header_line}", names, required_columns)

    width, line_numbers = len(names), []
    flat_cells: list[str] = []  # With one list per row, garbage collection dominates the reading time.
    for line_number, cells in _iterate_rows(path, text, delimiter):
        if line_number <= header_line or (row_cells := cells[:width]) == names:
            continue
        if not _has_width(cells, width):
            raise UserError(
                f"{path}, row {line_number}: the table has {width} columns, but this row has {len(cells)}. Correct or "
                f"delete the row; a cell that holds {delimiter!r} needs quotes."
            )
        line_numbers.append(line_number)
        flat_cells += row_cells
    return RawTable(
        path,
        names,
        [flat_cells[index::width] for index in range(width)],
        line_numbers,
        default_decimal_point=delimiter == ",",
    )


def _iterate_rows(path: Path, text: str, delimiter: str, strict: bool = True) -> Iterator[NumberedRow]:
    """Yield the non-blank rows. Unless `strict`, malformed CSV ends the iteration without an error."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line_number = 1
    try:
        for cells in reader:
            if any(cells := list(map(str.strip, cells))):
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise UserError(
                f"{path}, row {line_number}: {error}. Look there for a quote that is not closed."
            ) from error


def _count_non_empty(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _has_width(cells: Sequence[str], width: int) -> bool:
    """Return True if `cells` has at least `width` entries, and all further ones are empty."""
    return len(cells) >= width and not any(cells[width:])


def _require_columns(location: str, names: Sequence[str], required_columns: Sequence[str]) -> None:
    name_by_normalised = {normalise_text(name): name for name in names}
    unused_names = name_by_normalised.keys() - set(map(normalise_text, required_columns))
    for name in required_columns:
        if normalise_text(name) not in name_by_normalised:
            if matches := difflib.get_close_matches(normalise_text(name), unused_names, n=1):
                similar_name = name_by_normalised[matches[0]]
                raise UserError(
                    f"{location}: there is no column {name!r:.60}. If it is {similar_name!r:.60}, rename it."
                )
            message = f"{location}: there is no column {name!r:.60}. Add it"
            if len(unused_names) == len(name_by_normalised):
                raise MissingHeaderError(
                    f"{message}; if the file has no header, name its columns in data.table.columns."
                )
            raise UserError(f"{message}.")
