"""Why an update or a pool contribution is excluded: a code with typed parameters, and a text that is only for display.

Rules version 2 signs `encode_reason`, so a code and its parameter types never change. Rules version 1 signs the text,
so the template of a code that its reports contain never changes either.
"""

import re
import struct
from collections.abc import Callable
from enum import Enum
from typing import Any, Self
from urllib.parse import unquote

Parameter = int | float | str
"""A number, or the name of a tensor or a type. Only `ReasonCode.CUSTOM` takes free text."""

_NORM_RATIO = " {:.1f} times the round's median, and its limit was {:.1f}"
_NAN_BITS = "7ff8000000000000"


class ReasonCode(Enum):
    """Each reason's text template and parameter types. The signed code is the member's name in lower case."""

    # Ballots
    UNAVAILABLE = ("its file could not be fetched from its organisation's store",)
    MALFORMED = ("its file is malformed",)
    NOT_SAFETENSORS = ("it is not a safetensors file of ordinary tensors",)
    WRONG_LABEL = ("its file was made for another job, round or node",)
    MISSING_TENSOR = "tensor {} is missing", str
    EXTRA_TENSOR = "tensor {!r:.60} does not belong there", str
    WRONG_TENSOR_TYPE = "tensor {} is {}, not {}", str, str, str
    NO_SAMPLES = ("it reports no samples",)
    NON_FINITE = "tensor {} holds NaN or infinity; a lower learning rate may help", str
    OUT_OF_RANGE = "the change of tensor {} is out of range; a lower learning rate may help", str
    NEGATIVE_VARIANCE = "it makes the variance {} negative", str
    UNDECRYPTABLE_SHARES = ("its shares cannot be decrypted",)
    WRONG_COMMITMENT = ("a share does not match its commitment",)
    BUDGET_SPENT = ("its node's privacy budget is spent",)
    MODEL_FAILS = ("the model fails to run with it",)
    BELOW_MIN_ACCURACY = ("its accuracy on held-out data is below federation.min_accuracy",)

    # Pool offers and ballots
    POOL_UNDER_BUDGET = ("this node has a privacy budget, and so gives no raw samples",)
    ABOVE_MAX_ALPHA = "the job asks for α = {}, and this node gives at most {}", float, float
    LABEL_AS_FEATURE = ("the pool is unlabelled, but a feature of the job is one of this node's label_columns",)
    EMPTY_CONTRIBUTION = ("α of its samples is less than one sample",)
    OVERSIZED_CONTRIBUTION = "its share is over the limit of {:,} bytes or federation.max_samples", int
    UNDECRYPTABLE_CHUNKS = ("its key does not open its chunks",)
    WRONG_SAMPLE_COUNT = "it holds {} samples, not the {} that it offered", int, int
    NOT_LABELLED_SAMPLES = ("it must hold just inputs and labels",)
    NOT_UNLABELLED_SAMPLES = ("it must hold just inputs",)
    WRONG_SAMPLE_TYPE = "samples are {}, not {}", str, str
    NON_FINITE_SAMPLE = ("a sample holds NaN or infinity",)
    WORD_OUT_OF_RANGE = "a word is outside 0 to {}", int
    WRONG_LABEL_TYPE = "labels are not one {} a sample", str
    WRONG_WORD_LABEL_TYPE = "labels are not one {} a word", str
    NON_FINITE_LABEL = ("a label is NaN or infinite",)
    LABEL_OUT_OF_RANGE = "a label is outside 0 to {}", int

    # Local logs and simulations only, because the first parameter describes held-out data
    MEASURED_ACCURACY = "its accuracy on held-out data is {:.1%}, below {:.1%}", float, float

    # Defences
    LARGE_CHANGE = "its change is" + _NORM_RATIO, float, float
    LARGE_LAYER_CHANGE = "its change of one layer is" + _NORM_RATIO, float, float
    LARGE_BUFFER_CHANGE = "its change of BatchNorm's statistics or other buffers is" + _NORM_RATIO, float, float
    COLUMN_OUTLIER = "it changes weights of {} that the others leave alone, by" + _NORM_RATIO, str, float, float
    COLLUSION = "it has begun to push the model the same way as client {}", int
    OUTLIER_LAYERS = "{} of {} layers are outliers", int, int
    OUTLIER_MODEL = ("the flattened model is an outlier",)
    KRUM_RANK = "Krum ranks it {} of {}", int, int
    BULYAN = ("Bulyan did not pick it",)
    FLAME = ("its direction is outside the majority's cluster",)
    FOOLSGOLD = ("its history is too like another client's",)
    CUSTOM = "{}", str

    # The secret-shared mode
    UNREADABLE_SHARE = ("an organisation says that it cannot read its share; either side may be at fault",)
    TOO_LARGE = ("its values are too large to be measured in shares",)
    TOO_FEW_NODES = ("too few nodes outside one organisation were left to hide it in a sum",)

    # Rounds that leave the model unchanged
    SINGLE_ORGANISATION = ("the model is unchanged, because only one organisation's updates were permitted",)
    TOO_FEW_PERMITTED = ("the model is unchanged, because at most half of the submitted updates were permitted",)
    MAJORITY_BY_EXCLUSION = ("the model is unchanged, because exclusions gave one organisation most of the updates",)

    def __init__(self, template: str, *parameter_types: Callable[[Any], Parameter]) -> None:
        self.template, self.parameter_types = template, parameter_types


class Reason(str):
    """The text of a `ReasonCode` with its parameters. It is a `str`, so displays and `Ruling` accept it as text."""

    code: ReasonCode
    parameters: tuple[Parameter, ...]

    def __new__(cls, code: ReasonCode, *parameters: Parameter) -> Self:
        """Convert `parameters` to the types that `code` declares, and render the text."""
        values = tuple(convert(value) for convert, value in zip(code.parameter_types, parameters, strict=True))
        reason = super().__new__(cls, code.template.format(*values))
        reason.code, reason.parameters = code, values
        return reason

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.code, *self.parameters


def encode_reason(reason: str) -> str:
    """Return the code and the parameters, joined by colons, such as `krum_rank:2:10`. Plain text gets `CUSTOM`.

    The result is ASCII that needs no escaping in JSON.
    """
    coded = reason if isinstance(reason, Reason) else Reason(ReasonCode.CUSTOM, reason)
    return ":".join([coded.code.name.lower(), *map(_encode_parameter, coded.parameters)])


def decode_reason(encoded: str) -> Reason:
    """Return the reason of which `encoded` is the encoding. Raise ValueError if there is none."""
    name, *fields = encoded.split(":")
    if (code := ReasonCode.__members__.get(name.upper())) is None:
        raise ValueError(f"{name!r:.60} is not a reason code")
    decoders: dict[object, Callable[[str], Parameter]] = {int: int, float: decode_float, str: unquote}
    reason = Reason(code, *(decoders[cls](field) for cls, field in zip(code.parameter_types, fields, strict=True)))
    if encode_reason(reason) != encoded:
        raise ValueError(f"{encoded!r:.60} is not the canonical encoding of its reason")
    return reason


def encode_float(value: float) -> str:
    """Return the 16 lower-case hex digits of the IEEE 754 binary64 `value`. Every NaN has the same encoding."""
    return struct.pack(">d", value).hex() if value == value else _NAN_BITS


def decode_float(encoded: str) -> float:
    """Return the inverse of `encode_float`. Raise ValueError unless `encoded` is 16 hex digits."""
    if len(content := bytes.fromhex(encoded)) != 8:
        raise ValueError(f"{encoded!r:.60} is not the 16 hex digits of a float")
    return float(struct.unpack(">d", content)[0])


def _encode_parameter(value: Parameter) -> str:
    if isinstance(value, str):
        utf8 = value.encode(errors="replace")
        return re.sub(rb"[^A-Za-z0-9_.-]", lambda match: b"%%%02x" % ord(match[0]), utf8).decode()
    return encode_float(value) if isinstance(value, float) else str(value)
