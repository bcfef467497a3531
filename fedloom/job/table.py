"""The schema of a table. It is part of the job, so all members encode their rows alike without disclosing any."""

import unicodedata
from typing import Annotated, Any, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from fedloom.common.config import Settings

CategoryValue = str | bool | int | float
Number = Annotated[float, Field(strict=True, ge=-1e30, le=1e30)]


def normalise_text(value: object) -> str:
    """Normalise a name or cell for comparison: NFKC, case-folded, with underscores and whitespace as single spaces."""
    return " ".join(unicodedata.normalize("NFKC", str(value)).replace("_", " ").casefold().split())


class ColumnSchema(Settings):
    """The encoding of a column: numeric within `range`, or one-hot over `categories`.

    `missing` lists additional markers of a missing value.
    """

    range: tuple[Number, Number] | None = None
    categories: Annotated[tuple[CategoryValue, ...], Field(max_length=1000)] = ()
    missing: tuple[CategoryValue, ...] = ()

    @model_validator(mode="after")
    def _validate_encoding(self) -> Self:
        encodings = [
            encoding for encoding in ("range", "categories", "thresholds") if encoding in type(self).model_fields
        ]
        if sum(bool(getattr(self, encoding)) for encoding in encodings) != 1:
            raise ValueError(f"give it just one of {', '.join(encodings)}.")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("a range goes from a lower number to a higher one.")
        if len(
            {normalise_text(category) if isinstance(category, str) else category for category in self.categories}
        ) < len(self.categories):
            raise ValueError("a category is listed twice. Letter case does not tell them apart.")
        return self

    @model_serializer(mode="wrap")
    def _omit_empty_fields(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Serialise only non-empty fields, because the size of a job's settings on the ledger is limited."""
        return {key: value for key, value in handler(self).items() if value}

    @property
    def width(self) -> int:
        """The number of model inputs: one per category, or two for a number (scaled value and missing indicator)."""
        return len(self.categories) or 2

    @property
    def scale(self) -> tuple[float, float]:
        """The centre and half-width of `range`, which map a number to the interval from −1 to 1."""
        low, high = self.range or (-1, 1)
        return (low + high) / 2, (high - low) / 2


class LabelSchema(ColumnSchema):
    """The label column: `categories` or `thresholds` define classes, and `range` defines a regression target."""

    column: str
    thresholds: Annotated[tuple[Number, ...], Field(max_length=999)] = ()

    @model_validator(mode="after")
    def _validate_classes(self) -> Self:
        if len(self.categories) == 1:
            raise ValueError("a label needs at least two categories.")
        if list(self.thresholds) != sorted(set(self.thresholds)):
            raise ValueError("thresholds must be strictly increasing.")
        return self

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each class. Empty for a regression target."""
        if self.thresholds:
            return f"{self.column} <= {self.thresholds[0]:g}", *(
                f"{self.column} > {threshold:g}" for threshold in self.thresholds
            )
        return tuple(map(str, self.categories))


class TableSchema(Settings):
    """The label, the features and the missing-value markers of a tabular dataset."""

    label: LabelSchema
    features: Annotated[dict[str, ColumnSchema], Field(min_length=1)]
    missing: tuple[CategoryValue, ...] = ("?", "NA", "N/A", "NaN", "null")
    columns: tuple[str, ...] = ()
    """The names of all columns, in order, for a file that has no header."""

    @property
    def used_columns(self) -> tuple[str, ...]:
        """The names of the columns that the job reads: the features, and then the label."""
        return *self.features, self.label.column

    @model_validator(mode="after")
    def _validate_column_names(self) -> Self:
        used_names = list(map(normalise_text, self.used_columns))
        listed_names = list(map(normalise_text, self.columns))
        for names in (used_names, listed_names):
            if len(set(names)) < len(names):
                duplicate = next(name for name in names if names.count(name) > 1)
                raise ValueError(
                    f"the column {duplicate!r:.60} is named twice. Name it once; the label cannot be a feature."
                )
        if listed_names and (absent := set(used_names) - set(listed_names)):
            raise ValueError(f"columns lacks {min(absent)!r:.60}. List every column of the file, in order.")
        return self
