"""Calling a `module:function` reference from a local file. A string from a ledger is never passed to this module."""

import importlib
import sys
import traceback
from pathlib import Path
from typing import Any

from fedloom.common.errors import UserError


def add_import_directory(directory: Path) -> None:
    """Append `directory` to `sys.path`, unless it is already there."""
    if (name := str(directory.absolute())) not in sys.path:
        sys.path.append(name)


def call_function(reference: str) -> Any:
    """Import the module of `reference`, call its function with no arguments, and return the result.

    The working directory is searched first. Any exception is raised as a `UserError`.
    """
    module, _, name = reference.partition(":")
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, working_directory)
    importlib.invalidate_caches()
    try:
        return getattr(importlib.import_module(module), name)()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise UserError(
                f"{reference}: there is no module {module} in {working_directory}. Run the command in its directory."
            ) from error
        raise UserError(
            f"{reference} failed: {describe_exception(error)}. Correct the function or the reference."
        ) from error


def describe_exception(error: Exception) -> str:
    """Format `error` as one line, with the innermost traceback location that is in the user's code."""
    frames = traceback.extract_tb(error.__traceback__)
    library_prefixes = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
    locations = [
        f" ({frame.filename}, line {frame.lineno})"
        for frame in frames
        if not frame.filename.startswith(library_prefixes)
    ]
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}{''.join(locations[-1:])}"
