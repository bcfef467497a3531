"""Formatting values as single-line TOML, which tomli-w does not support."""

import json
import re
from typing import Any


def format_inline_toml(value: Any) -> str:
    """Format `value` as TOML on one line. Unprintable characters in strings are escaped."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{format_key(key)} = {format_inline_toml(item)}" for key, item in value.items()) + " }"
    text = json.dumps(value, ensure_ascii=False)
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in text)


def format_key(key: str) -> str:
    """Format `key` as a TOML key, quoted only if necessary."""
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else format_inline_toml(key)
