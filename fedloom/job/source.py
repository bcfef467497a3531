"""The location of a member's data or code. These settings are in an operator's configuration, never on a ledger."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from fedloom.common.config import Settings
from fedloom.job.fields import FunctionReference, UnitInterval, is_function_reference
from fedloom.job.table import normalise_text


def _resolve_relative_path(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or "", path.expanduser())


def _reject_empty_path(path: object) -> object:
    if isinstance(path, str) and not path.strip():
        raise ValueError('the path is empty. Specify one, or "." for the directory of this file.')
    return path


LocalPath = Annotated[Path, BeforeValidator(_reject_empty_path), AfterValidator(_resolve_relative_path)]
"""A path that is relative to the directory of the configuration file, which is the validation context."""


class DataSource(Settings):
    """The location of a member's dataset. A bare string is shorthand for `path` or `function`."""

    path: LocalPath | None = None
    function: FunctionReference | None = None
    hold_out: Annotated[UnitInterval, Field(gt=0, lt=1)] | None = None
    """The fraction of the samples that a node excludes from training and an aggregator tests on."""
    allowed_columns: tuple[str, ...] | None = None
    """The columns that a job may name. Required for a table."""
    label_columns: tuple[str, ...] = ()
    """The columns that an unlabelled pool never receives. `has_label_feature` has the default."""
    columns: tuple[str, ...] = ()
    """The names of all columns, in order, for a file that has no header."""

    @property
    def is_table(self) -> bool:
        """Whether `path` is an existing file whose columns a job selects by name."""
        return (
            self.path is not None
            and self.path.suffix != ".safetensors"
            and self.path.exists()
            and not self.path.is_dir()
        )

    @model_validator(mode="before")
    @classmethod
    def _expand_string(cls, value: object) -> object:
        if isinstance(value, str | Path):
            return {"function" if is_function_reference(str(value)) else "path": value}
        return value

    @model_validator(mode="after")
    def _require_path_or_function(self) -> Self:
        if (self.path is None) == (self.function is None):
            raise ValueError("give it either a path or a function.")
        return self

    @model_validator(mode="after")
    def _require_allowed_labels(self) -> Self:
        if self.allowed_columns is None:
            return self
        allowed_names = set(map(normalise_text, self.allowed_columns))
        for name in self.label_columns:
            if normalise_text(name) not in allowed_names:
                raise ValueError(f"label_columns has {name!r:.60}, but allowed_columns does not. List it in both.")
        return self

    def __str__(self) -> str:
        return str(self.path or self.function)
