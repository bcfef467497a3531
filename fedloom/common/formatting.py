"""Formatting of numbers, lists and untrusted text for reports and terminals."""

import json
from collections.abc import Collection
from itertools import islice


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage with one decimal, and None as a dash."""
    return "–" if fraction is None else f"{fraction:.1%}"


def format_setting(value: object) -> str:
    """Format a setting's value in the syntax of `--set`."""
    if value is None:
        return "default"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or regular plural of `noun`, such as `1,200 samples`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Collection[object], max_items: int = 12) -> str:
    """Join the first `max_items` of `items` with commas, and append the number of omitted items."""
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(map(str, islice(items, max_items))) + suffix


def replace_unprintable(text: str) -> str:
    """Replace each unprintable character by a space, so that `text` has no line breaks or terminal escapes."""
    return text if text.isprintable() else "".join(character if character.isprintable() else " " for character in text)


def truncate_text(text: str, max_length: int) -> str:
    """Return `text` as one printable line of at most `max_length` characters, with an ellipsis in the middle."""
    tail_length = max_length // 4
    return replace_unprintable(
        text if len(text) <= max_length else f"{text[: max_length - tail_length - 1]}…{text[-tail_length:]}"
    )
