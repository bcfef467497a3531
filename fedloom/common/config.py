"""Reading and validating TOML settings, with error messages that name the invalid key."""

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from fedloom.common.errors import UserError

MAX_FILE_BYTES = 1 << 20
_MAX_REPORTED_ERRORS = 5


class Settings(BaseModel):
    """The base class of validated, immutable settings. An unknown key is an error."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )


SettingsT = TypeVar("SettingsT", bound=Settings)


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`. Raise `UserError` if it is unreadable, invalid or above `MAX_FILE_BYTES`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than 1 MiB, the limit for a settings file. Specify a TOML file.")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}. Correct that line; strings need ASCII quotes.") from error


def validate_settings(
    settings_type: type[SettingsT], values: Mapping[str, Any], source_name: str, context: object = None
) -> SettingsT:
    """Build `settings_type` from `values`, or raise a `UserError` that starts with `source_name` and lists the errors.

    A field with an alias is accepted only under that alias. `context` is passed to the validators.
    """
    try:
        return settings_type.model_validate(values, context=context, by_name=False)
    except ValidationError as error:
        messages = [_format_validation_error(settings_type, details) for details in error.errors()]
        raise UserError(f"{source_name}: " + " ".join(messages[:_MAX_REPORTED_ERRORS])) from None


def _format_validation_error(settings_type: type[Settings], error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return _format_unknown_key(settings_type, error["loc"])
    if error["type"] == "missing":
        return f"{key} is missing. Add it."
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}" if key else str(error["ctx"]["error"])
    if error["type"] == "model_type":
        return f"{key} is {error['input']!r:.60}, but it should be a table. Put its settings under [{key}]."
    return f"{key} is {error['input']!r:.60}, but {error['msg'].replace('Input', 'it', 1)}."


def _format_unknown_key(settings_type: type[Settings], location: Sequence[str | int]) -> str:
    """Suggest a similar key of the same table, the same key in another table, or any similar key, in that order."""
    key = ".".join(map(str, location))
    table, _, name = key.rpartition(".")
    siblings = {
        sibling: f"{table}.{sibling}".lstrip(".") for sibling in _get_fields(_get_type_at(settings_type, location[:-1]))
    }
    all_keys = _list_dotted_keys(settings_type)
    suggestions = (
        [siblings[sibling] for sibling in difflib.get_close_matches(name.lower(), siblings, n=1, cutoff=0.75)]
        or [other for other in all_keys if other.rpartition(".")[2] == name.lower()]
        or difflib.get_close_matches(key.lower(), all_keys, n=1, cutoff=0.8)
    )
    if suggestions:
        return f"{key} is not a setting. Did you mean {suggestions[0]}?"
    return f"{key} is not a setting. The settings there are {', '.join(siblings)}."


def _get_fields(settings_type: type[Settings]) -> dict[str, FieldInfo]:
    """Return the fields by the key that a file uses, which is the alias where there is one."""
    return {field.alias or name: field for name, field in settings_type.model_fields.items()}


def _list_dotted_keys(settings_type: type[Settings], prefix: str = "") -> list[str]:
    dotted_keys = []
    for key in _get_fields(settings_type):
        dotted_keys.append(prefix + key)
        if nested_type := _get_nested_type(settings_type, key):
            dotted_keys += _list_dotted_keys(nested_type, f"{prefix}{key}.")
    return dotted_keys


def _get_type_at(settings_type: type[Settings], location: Sequence[str | int]) -> type[Settings]:
    """Return the settings class at `location`, skipping steps that are user-defined keys or list indices."""
    for step in location:
        settings_type = _get_nested_type(settings_type, str(step)) or settings_type
    return settings_type


def _get_nested_type(settings_type: type[Settings], key: str) -> type[Settings] | None:
    annotation = field.annotation if (field := _get_fields(settings_type).get(key)) else None
    options = get_args(annotation) or (annotation,)
    return next((option for option in options if isinstance(option, type) and issubclass(option, Settings)), None)
