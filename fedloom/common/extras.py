"""Checks for optional dependencies."""

from importlib.util import find_spec

from fedloom.common.errors import UserError


def require_library(library: str, extra: str, feature: str) -> None:
    """Raise `UserError` if `library` is not installed. The message names `feature` and the pip `extra`."""
    if not find_spec(library):
        raise UserError(f"{feature} needs {library}. In a clone of Fedloom, run: pip install -e '.[{extra}]'")
