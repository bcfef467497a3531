"""The signed bytes of an aggregation report. No library prints any part of them, so no upgrade changes them.

Both formats are JSON without whitespace. The functions take and return the report's fields by their stored names.
"""

import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from pydantic_core import from_json

from fedloom.common.reasons import decode_float, decode_reason, encode_float, encode_reason

_FLOAT_DIGITS = 16
_SHORT_ESCAPES = {'"': '\\"', "\\": "\\\\", "\b": "\\b", "\f": "\\f", "\n": "\\n", "\r": "\\r", "\t": "\\t"}


def encode_format_1(fields: Mapping[str, Any]) -> bytes:
    """Return the bytes that pydantic 2.14 writes: reasons as text, and floats as their shortest decimals."""
    return _write_json(fields).encode()


def encode_format_2(fields: Mapping[str, Any]) -> bytes:
    """Return the canonical bytes: clients in ascending order, reasons as codes, and floats as their bits in hex."""
    canonical = {
        "format": 2,
        "round": fields["round"],
        "accepted": sorted(fields["accepted"]),
        "rejected": _map_values(fields["rejected"], encode_reason),
        "flags": _map_values(fields["flags"], sorted),
        "similarity": _map_values(fields["similarity"], encode_float),
        "mean_sample_count": fields["usual_samples"],
        "defence_state": _map_values(fields["memory"], lambda values: "".join(map(encode_float, values))),
    }
    return _write_json(canonical).encode()


def decode_fields(content: bytes) -> dict[str, Any]:
    """Return the unvalidated fields of a report in either format. Raise ValueError if it is malformed."""
    try:
        fields = from_json(content, allow_inf_nan=False)  # Unlike `json`, it limits the depth of nesting.
        if fields.get("format") == 2:
            fields["rejected"] = _map_values(fields["rejected"], decode_reason)
            fields["similarity"] = _map_values(fields["similarity"], decode_float)
            fields["defence_state"] = _map_values(fields["defence_state"], _decode_floats)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError("it does not have the structure of an aggregation report") from error
    return dict(fields)


def is_same_report(signed: bytes, computed: bytes) -> bool:
    """Return whether `signed` is the report `computed`, up to the spelling of decimal floats.

    Format 1 was written by pydantic, which prints `1e16` up to version 2.12 and `1e+16` afterwards. Format 2 has no
    decimal floats, so it must match byte for byte.
    """
    return signed == computed or _respell_floats(signed) == _respell_floats(computed)


def _respell_floats(content: bytes) -> bytes:
    """Replace each float outside a string by its `repr`. An unterminated string extends to the end."""
    tokens = rb'"(?:[^"\\]|\\.)*+"?|-?(?:0|[1-9]\d*+)((?:\.\d++)?(?:e[+-]?\d++)?)'
    return re.sub(tokens, lambda match: b"%r" % float(match[0]) if match[1] else match[0], content, flags=re.DOTALL)


def _map_values(mapping: Mapping[Any, Any], convert: Callable[[Any], Any]) -> dict[Any, Any]:
    return {key: convert(mapping[key]) for key in sorted(mapping)}


def _decode_floats(encoded: str) -> list[float]:
    return [decode_float(encoded[start : start + _FLOAT_DIGITS]) for start in range(0, len(encoded), _FLOAT_DIGITS)]


def _write_json(value: object) -> str:
    match value:
        case float():
            return _write_decimal(float(value))  # A NumPy float has another `repr`.
        case int():
            return str(value)
        case str():
            return '"' + re.sub(r'["\\\x00-\x1f]', _escape_character, value) + '"'
        case Mapping():
            return "{" + ",".join(f'"{key}":{_write_json(item)}' for key, item in value.items()) + "}"
        case list() | tuple():
            return "[" + ",".join(map(_write_json, value)) + "]"
        case None:
            return "null"
    raise TypeError(f"A report cannot hold a {type(value).__name__}.")


def _escape_character(match: re.Match[str]) -> str:
    return _SHORT_ESCAPES.get(match[0], f"\\u{ord(match[0]):04x}")


def _write_decimal(value: float) -> str:
    """Return the shortest decimal that rounds to `value`, with an unpadded exponent below 1e-5 and from 1e16."""
    if not math.isfinite(value):
        raise ValueError(f"A report in format 1 cannot hold {value}.")
    digits, _, exponent = repr(value).partition("e")
    if exponent == "-05":
        return f"{Decimal(repr(value)):f}"
    return f"{digits}e{int(exponent):+}" if exponent else digits
