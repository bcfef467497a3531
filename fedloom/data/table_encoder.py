"""Encoding a table's rows as samples, using only the job's schema and no statistics of the data."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedloom.data.cell_parser import CellParser, parse_schema_value
from fedloom.data.samples import Samples
from fedloom.data.table_reader import RawTable, read_table
from fedloom.job.table import CategoryValue, ColumnSchema, TableSchema, normalise_text
from fedloom.tensors.weights import Array

_OUT_OF_RANGE_TOLERANCE = 10
"""A column is an error if more than this many values, and more than half of its values, are out of range."""
_MAX_MAGNITUDE = 1e30


class TableEncoder:
    """Encodes `content`, a table or its path, by the schema `table`. Unless `labelled`, it needs no label column."""

    def __init__(self, content: RawTable | Path, table: TableSchema, *, labelled: bool = True) -> None:
        names = list(table.used_columns if labelled else table.features)
        headerless_orders: list[Sequence[str]] = [table.columns] if table.columns else []
        if table.columns and not labelled:
            headerless_orders.append(
                [name for name in table.columns if normalise_text(name) != normalise_text(table.label.column)]
            )
        self._table = table
        self.raw_table = content if isinstance(content, RawTable) else read_table(content, names, headerless_orders)
        self._parser = CellParser(self.raw_table, names)
        self.warnings: list[str] = []
        """Warnings about missing and clipped feature values, which `encode_inputs` appends."""

    def encode_samples(self) -> Samples:
        """Encode the features and the label of every row."""
        return Samples(self.encode_inputs(), self.encode_labels())

    def encode_inputs(self) -> Array:
        """Encode the features as float32: one-hot categories, and scaled numbers with a missing-value indicator."""
        return np.concatenate(
            [self._encode_feature(*item) for item in self._table.features.items()], axis=1, dtype=np.float32
        )

    def encode_labels(self) -> Array:
        """Encode the labels as class indices or regression targets. Raise `UserError` if one is missing."""
        label = self._table.label
        values = self._parse_values(label.column, label)
        if (is_missing := np.isnan(values)).any():
            cell = self.raw_table.get_column(label.column)[int(is_missing.argmax())]
            raise self.raw_table.build_cell_error(
                label.column, cell, "leaves the row with no label. Fill it in, or delete the row."
            )
        if label.thresholds:
            return np.searchsorted(label.thresholds, values).astype(np.int64)
        return values.astype(np.int64 if label.categories else np.float32)

    def _encode_feature(self, name: str, column: ColumnSchema) -> Array:
        values = self._parse_values(name, column)
        if (is_missing := np.isnan(values)).any():
            self.warnings.append(f"{name} is missing in {is_missing.sum():,} of {len(values):,} rows")
        if not column.range:
            one_hot: Array = values[:, None] == np.arange(len(column.categories))
            return one_hot
        low, high = column.range
        if (out_of_range := (values < low) | (values > high)).any():
            extent = f"{out_of_range.sum():,} of {len(values):,} rows"
            if out_of_range.sum() > max(_OUT_OF_RANGE_TOLERANCE, (~is_missing).sum() / 2):
                raise self.raw_table.build_cell_error(
                    name,
                    self.raw_table.get_column(name)[int(out_of_range.argmax())],
                    f"is outside {low:g} to {high:g}, as in {extent}. Check the unit, or list the value as missing.",
                )
            self.warnings.append(f"{name} is outside {low:g} to {high:g} in {extent}, and counts as the nearer end")
        centre, half_width = column.scale
        return np.stack([np.nan_to_num((values.clip(low, high) - centre) / half_width), is_missing], axis=1)

    def _parse_values(self, name: str, column: ColumnSchema) -> Array:
        """Return each row's number or category index in the column `name`, and NaN where it is missing."""
        missing: tuple[CategoryValue, ...] = ("", *self._table.missing, *column.missing)
        special_values = dict.fromkeys(map(parse_schema_value, missing), np.nan)
        special_values |= {parse_schema_value(category): index for index, category in enumerate(column.categories)}
        values = {}
        for cell, parsed in self._parser.parse_column(name).items():
            if parsed in special_values:
                values[cell] = special_values[parsed]
            elif column.categories:
                choices = ", ".join(map(str, column.categories))
                raise self.raw_table.build_cell_error(
                    name, cell, f"is none of {choices:.200}. Correct it, or add it to the schema."
                )
            elif isinstance(parsed, str) or abs(parsed) > _MAX_MAGNITUDE:
                raise self.raw_table.build_cell_error(
                    name, cell, "is not a usable number. Correct it, or empty the cell if unknown."
                )
            else:
                values[cell] = parsed
        return np.fromiter(map(values.__getitem__, self.raw_table.get_column(name)), np.float64)
