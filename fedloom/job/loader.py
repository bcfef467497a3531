"""Loading job files, and applying overrides such as `train.epochs=2`."""

import copy
import tomllib
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from fedloom.common.config import read_toml, validate_settings
from fedloom.common.errors import UserError
from fedloom.job import Job

JobSource = Job | Mapping[str, Any] | str | PathLike[str]
"""A job, its settings as nested dictionaries, or the path of a job file."""

_CONFLICTING_KEYS = {"data.beta": "dirichlet", "data.dirichlet": "beta", "train.epochs": "steps"}
"""Overriding a key removes this other key of the same table, unless that is overridden too."""


def load_job(source: JobSource, changes: Mapping[str, Any] | None = None) -> Job:
    """Read and validate a job. `changes` maps dotted keys to new values; None resets a key to its default."""
    if isinstance(source, Job):
        values, source_name = source.model_dump(exclude_unset=True, exclude_none=True), "The job"
    elif isinstance(source, Mapping):
        values, source_name = copy.deepcopy(dict(source)), "The job"
    else:
        values, source_name = read_toml(Path(source)), str(source)
        if not values and not changes:
            raise UserError(f"{source} sets nothing. `fedloom init` writes a job to start from.")
    changes = changes or {}
    for key, value in changes.items():
        table, name = _resolve_key(values, key)
        if value is None:
            table.pop(name, None)
            continue
        table[name] = copy.deepcopy(value)
        if (
            conflicting_key := _CONFLICTING_KEYS.get(key)
        ) and f"{key.partition('.')[0]}.{conflicting_key}" not in changes:
            table.pop(conflicting_key, None)
    return validate_settings(Job, values, source_name)


def parse_changes(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `key=value` assignments, as given to `--set`, into the `changes` of `load_job`."""
    changes = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise UserError(f"{assignment!r} sets nothing. Write it as key=value, such as train.epochs=2.")
        changes[key.strip()] = parse_value(text)
    return changes


def parse_value(text: str) -> Any:
    """Parse `text` as a TOML value, or else as an unquoted string. Empty text gives None, meaning the default."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip() or None


def _resolve_key(values: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """Return the nested table that holds the dotted `key`, creating it if necessary, and the key's last part."""
    *tables, name = key.split(".")
    for table in tables:
        values = values.setdefault(table, {})
        if not isinstance(values, dict):
            raise UserError(f"{key} is not a setting: {table} has no keys of its own. Check the spelling.")
    return values, name
