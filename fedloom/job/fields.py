"""Annotated types and validators for settings fields."""

import difflib
import re
from collections.abc import Collection
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from fedloom.common.addresses import split_address


def is_function_reference(name: str) -> bool:
    """Return True if `name` has the form `module:function`."""
    return re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


def build_choice_validator(names: Collection[str]) -> AfterValidator:
    """Build a validator that accepts one of `names`, in any letter case, or a `module:function` reference.

    `names` is read at each validation, so it may be a registry that grows later.
    """

    def validate_choice(name: str) -> str:
        if is_function_reference(name):
            return name
        if name.lower() in names:
            return name.lower()
        suggestion = "".join(
            f" Did you mean {match!r}?" for match in difflib.get_close_matches(name.lower(), names, n=1)
        )
        raise ValueError(f'{name!r:.60} is not known.{suggestion} Choose {", ".join(names)} or "module:function".')

    return AfterValidator(validate_choice)


def _validate_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise ValueError(f"{name!r:.60} is not a device. Choose auto, cpu, cuda, cuda:N or mps.")
    return name


def _validate_name(name: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,100}", name):
        raise ValueError(f"{name!r:.60} is not a name. Use 1 to 100 letters, digits, dots, dashes and underscores.")
    return name


def _validate_function_reference(name: str) -> str:
    if not is_function_reference(name):
        raise ValueError(f'{name!r:.60} names no function. Write it as "module:function".')
    return name


def _validate_address(address: str) -> str:
    split_address(address)
    return address


CASE_INSENSITIVE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)

Device = Annotated[str, CASE_INSENSITIVE, AfterValidator(_validate_device)]
Name = Annotated[str, AfterValidator(_validate_name)]
FunctionReference = Annotated[str, AfterValidator(_validate_function_reference)]
Address = Annotated[str, AfterValidator(_validate_address)]
UnitInterval = Annotated[float, Field(ge=0, le=1, strict=True)]
Positive = Annotated[float, Field(gt=0, le=1e9, strict=True)]
NonNegative = Annotated[float, Field(ge=0, le=1e9, strict=True)]
Count = Annotated[int, Field(ge=1, le=10**9, strict=True)]
Index = Annotated[int, Field(ge=0, le=2**63 - 1, strict=True)]
