"""Passing results from a worker to its parent through shared memory. A pipe is much slower for large arrays."""

import pickle
from itertools import pairwise
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple


class ResultHandle(NamedTuple):
    """What is sent through the pipe instead of a result."""

    pickled: bytes
    offsets: list[int]
    """The boundaries, in shared memory, of the arrays that are not in `pickled`."""


class SharedBuffers:
    """`buffer_count` buffers of `buffer_bytes` each, in one block of shared memory."""

    def __init__(self, context: BaseContext, buffer_count: int, buffer_bytes: int) -> None:
        self.buffer_count, self._buffer_bytes = buffer_count, buffer_bytes
        self._memory = context.RawArray("B", buffer_count * buffer_bytes)

    def write_result(self, buffer_index: int, result: object) -> ResultHandle:
        """Pickle `result`, with its arrays in the buffer. An array that does not fit is pickled into the handle."""
        memory, offsets = memoryview(self._memory).cast("B"), [buffer_index * self._buffer_bytes]

        def store_array(array: pickle.PickleBuffer) -> bool:
            """Copy `array` to the buffer, or return True to make pickle serialise it in-band."""
            if (end := offsets[-1] + array.raw().nbytes) > offsets[0] + self._buffer_bytes:
                return True
            memory[offsets[-1] : end] = array.raw()
            offsets.append(end)
            return False

        return ResultHandle(pickle.dumps(result, protocol=5, buffer_callback=store_array), offsets)

    def read_result(self, handle: ResultHandle) -> Any:
        """Return a copy of the result, so that its buffer can be reused."""
        memory = memoryview(self._memory)
        arrays = (bytearray(memory[start:end]) for start, end in pairwise(handle.offsets))
        return pickle.loads(handle.pickled, buffers=arrays)
