import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedloom.tensors import weights
from fedloom.tensors.update import (
    MIN_EXPONENT,
    apply_update,
    decode_update,
    encode_update,
    find_update_error,
    make_label,
    make_update,
    quantise_tensor,
)
from fedloom.tensors.weights import Layout, MalformedError
from tests.core.synthetic_rounds import (
    COUNTER,
    INITIAL_MODEL,
    LAYOUT,
    MEAN,
    SIZE,
    VARIANCE,
    dequantise_tensor,
    get_slice,
    make_honest_rows,
    make_updates,
)

ROWS = st.sampled_from([np.float32, np.float64]).flatmap(
    lambda dtype: arrays(dtype, st.integers(0, 12), elements={"allow_nan": False, "allow_infinity": False})
)
LABEL = make_label("job", 3, 5)
UPDATE = make_updates(make_honest_rows(1))[0]
UPDATE_FILE = encode_update(LAYOUT, UPDATE, LABEL)


@given(ROWS)
def test_the_quantisation_error_is_at_most_one_part_in_32767_of_the_largest_value(row):
    original, change = row.astype(np.float64), quantise_tensor(row)
    exact = np.ldexp(original, -change.exponent)
    bound = 1 if change.exponent == MIN_EXPONENT else np.abs(exact).max(initial=0) / 32767
    assert (np.abs(change.values - exact) <= bound).all()
    assert change.values.dtype == np.int16 and (row == original).all()


@given(ROWS)
def test_truncation_rounds_towards_zero(row):
    actual = dequantise_tensor(quantise_tensor(row, truncate=True))
    assert (np.abs(actual) <= np.abs(row)).all() and (np.sign(actual) * np.sign(row) >= 0).all()


def test_a_tiny_tensor_keeps_its_precision_beside_a_huge_one():
    initial_model = {name: np.zeros(3, np.float32) for name in ("tiny", "huge", "unchanged")}
    trained = {
        "tiny": np.float32([1e-30, -2e-30, 0]),
        "huge": np.float32([1e12, 3e12, 0]),
        "unchanged": initial_model["unchanged"],
    }
    layout = Layout(parameters=tuple(initial_model))
    update = make_update(layout, initial_model, trained, 1)
    assert find_update_error(layout, initial_model, update) is None
    for name, tensor in apply_update(layout, initial_model, update).items():
        np.testing.assert_allclose(tensor, trained[name], rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_an_update_of_any_dtype_and_shape_round_trips_through_its_file(dtype, shape):
    layout = Layout(parameters=("w",), integer_buffers=("n",), tied_weights=(("alias", "w"),))
    initial_model = {"w": np.ones(shape, dtype), "alias": np.ones(shape, dtype), "n": np.array(1), "frozen": np.ones(2)}
    trained = initial_model | {
        "w": np.full(shape, 1.5, dtype),
        "alias": np.full(shape, 1.5, dtype),
        "n": np.array(2**40),
    }
    content = encode_update(layout, make_update(layout, initial_model, trained, 9), LABEL)
    decoded = decode_update(layout, initial_model, content, LABEL, 9)
    assert weights.to_bytes(apply_update(layout, initial_model, decoded)) == weights.to_bytes(trained)
    assert b"frozen" not in content and b"alias" not in content


def make_modified_file(**tensors):
    merged = weights.from_bytes(UPDATE_FILE) | tensors
    return weights.to_bytes({name: tensor for name, tensor in merged.items() if tensor is not None})


MALFORMED = {
    "empty": (b"", "not a safetensors file"),
    "truncated": (UPDATE_FILE[:-1], "not a safetensors file"),
    "padded": (UPDATE_FILE + b"\0", "not a safetensors file"),
    "oversized header": (b"\xff" * 8 + UPDATE_FILE[8:], "not a safetensors file"),
    "another job": (encode_update(LAYOUT, UPDATE, make_label("other", 3, 5)), "another job, round or node"),
    "another round": (encode_update(LAYOUT, UPDATE, make_label("job", 2, 5)), "another job, round or node"),
    "another node": (encode_update(LAYOUT, UPDATE, make_label("job", 3, 4)), "another job, round or node"),
    "a model": (weights.to_bytes(INITIAL_MODEL), "another job, round or node"),
    "no tensor": (make_modified_file(last=None), "last is missing"),
    "no integer buffer": (make_modified_file(**{COUNTER: None}), f"{COUNTER} is missing"),
    "extra tensor": (make_modified_file(extra=np.zeros(1, np.int16)), "'extra' does not belong"),
    "wrong size": (make_modified_file(last=np.zeros(SIZE + 1, np.int16)), r"last is int16\[301\]"),
    "wrong type": (make_modified_file(last=np.zeros(SIZE, np.float16)), "last is float16"),
    "wrong integer buffer": (make_modified_file(**{COUNTER: np.array([7])}), r"int64\[1\], not int64\[\]"),
    "too few exponents": (make_modified_file(**{"<exponents>": np.zeros(1, np.int16)}), "exponents"),
}


@pytest.mark.parametrize(("content", "reason"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_file_is_refused_with_the_reason(content, reason):
    with pytest.raises(MalformedError, match=reason):
        decode_update(LAYOUT, INITIAL_MODEL, content, LABEL, 100)


@pytest.mark.parametrize("exponent", [-(2**15), MIN_EXPONENT - 1, 2000])
def test_a_forged_exponent_is_refused(exponent):
    content = make_modified_file(**{"<exponents>": np.full(len(LAYOUT.averaged), exponent, np.int16)})
    assert "out of range" in find_update_error(
        LAYOUT, INITIAL_MODEL, decode_update(LAYOUT, INITIAL_MODEL, content, LABEL, 100)
    )


@pytest.mark.parametrize(
    ("tensor", "value", "reason"),
    [
        ("third", np.nan, "third holds NaN or infinity"),
        ("third", np.inf, "third holds NaN or infinity"),
        (MEAN, -np.inf, f"{MEAN} holds NaN or infinity"),
        ("third", 1e30, "third is out of range"),
        (VARIANCE, -1.001, f"{VARIANCE} negative"),
    ],
)
def test_an_invalid_value_is_encoded_and_then_refused_with_its_tensors_name(tensor, value, reason):
    rows = make_honest_rows(1)
    rows[0, get_slice(tensor).start + 4] = value
    decoded = decode_update(LAYOUT, INITIAL_MODEL, encode_update(LAYOUT, make_updates(rows)[0], LABEL), LABEL, 100)
    assert reason in find_update_error(LAYOUT, INITIAL_MODEL, decoded)


@pytest.mark.parametrize("sample_count", [0, -1])
def test_an_update_without_samples_is_refused(sample_count):
    assert (
        find_update_error(LAYOUT, INITIAL_MODEL, decode_update(LAYOUT, INITIAL_MODEL, UPDATE_FILE, LABEL, sample_count))
        == "it reports no samples"
    )


@given(arrays(np.float32, (2, 6), elements=st.floats(0, 2**20, width=32)))
def test_rounding_never_makes_an_honest_variance_negative(variances):
    layout = Layout(parameters=(), buffers=(VARIANCE,))
    initial_model, trained = ({VARIANCE: row} for row in variances)
    assert find_update_error(layout, initial_model, make_update(layout, initial_model, trained, 1)) is None
