import json
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from fedloom.ledger.store.blob_store import MODELS, BlobKey, BlobStore
from fedloom.tensors import weights
from fedloom.tensors.weights import MalformedError

DTYPES = [*"u8 i8 f8 c8 f4 >f4 u4 i4 f2 u2 i2 i1 u1 ?".split(), ml_dtypes.bfloat16]  # noqa: SIM905
TENSORS = st.builds(
    lambda shape, dtype: np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype).T,
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(DTYPES),
)
MODELS_OF_ANY_NAMES = st.dictionaries(st.text(max_size=4) | st.sampled_from(["about", "copy"]), TENSORS, max_size=8)


def describe_tensors(model):
    return {name: (tensor.dtype, tensor.shape, tensor.tobytes()) for name, tensor in model.items()}


@given(MODELS_OF_ANY_NAMES)
def test_files_equal_those_of_the_safetensors_library_byte_for_byte(model):
    contiguous = {name: np.asarray(tensor, tensor.dtype.name, order="C") for name, tensor in model.items()}
    assert weights.to_bytes(model) == safetensors.numpy.save(contiguous)
    assert describe_tensors(weights.from_bytes(safetensors.numpy.save(contiguous, {"a": "b"}))) == describe_tensors(
        contiguous
    )


NUMBERS = st.integers(-1, 9) | st.sampled_from([2**32, 2**63, 2**70, 1.0, "1", True])
ENTRIES = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["U8", "I16", "F8", 1]),
        "shape": st.lists(NUMBERS, max_size=2),
        "data_offsets": st.lists(NUMBERS, min_size=1, max_size=3),
    }
)
VALID_HEADER = {
    "a": {"dtype": "I16", "shape": [2], "data_offsets": [0, 4]},
    "b": {"dtype": "U8", "shape": [4], "data_offsets": [4, 8]},
}


def make_file(header, size=8):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(range(size))


@given(st.sampled_from("abc"), st.sampled_from(list(VALID_HEADER["a"])), ENTRIES, st.sampled_from([7, 8, 8, 8, 9]))
def test_no_header_is_accepted_that_the_library_refuses(name, field, entry, size):
    content = make_file(VALID_HEADER | {name: VALID_HEADER.get(name, entry) | {field: entry[field]}}, size)
    with suppress(MalformedError):
        assert describe_tensors(weights.from_bytes(content)) == describe_tensors(safetensors.numpy.load(content))


@pytest.mark.parametrize("offsets", [[0, 4], [2, 6], [5, 9], [8, 4]])
def test_tensors_that_overlap_or_leave_a_gap_are_refused(offsets):
    assert weights.from_bytes(make_file(VALID_HEADER))["b"].tolist() == [4, 5, 6, 7]
    with pytest.raises(MalformedError):
        weights.from_bytes(make_file(VALID_HEADER | {"b": VALID_HEADER["b"] | {"data_offsets": offsets}}))


def test_a_large_stored_model_is_read_without_a_copy_and_never_written_through(tmp_path):
    blob_store, model = BlobStore(tmp_path), {"w": np.arange(1 << 21, dtype=np.float32)}
    key = BlobKey("job", MODELS, blob_store.add_blob("job", MODELS, *weights.to_chunks(model)))
    content = blob_store.read_blob(key, 1 << 30)
    (tensor,) = weights.from_bytes(content).values()
    assert np.shares_memory(tensor, content) and (tensor == model["w"]).all()
    tensor[:] = 0
    assert blob_store.find_blob(key).read_bytes() == weights.to_bytes(model)


@pytest.mark.parametrize("dtype", DTYPES)
def test_only_bfloat16_is_detected_as_bfloat16(dtype):
    assert weights.is_bfloat16(np.zeros(1, dtype)) == (dtype is ml_dtypes.bfloat16)
