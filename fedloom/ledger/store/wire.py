"""The constants of the store's gRPC service. Its messages are raw bytes, so it has no schema."""

SERVICE = "fedloom.Store"
KEY_HEADER = "fedloom-place"
CHUNK_BYTES = 1 << 20
BLOCK_BYTES = 64 << 10
"""A `Get` may name a base blob in the same namespace that the caller has. The response then has one message per
block of this size, which is empty if the block equals the base's."""
STORE_PORT_OFFSET = 2
"""The store's port minus the port of its organisation's first peer."""
FLOW_CONTROL = (("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 8 << 20))
"""A fixed flow-control window. With gRPC's adaptive one, a busy receiver buffers most of a blob in memory."""

_MIN_BYTES_PER_SECOND = 1 << 20


def compute_transfer_timeout(byte_count: int) -> float:
    """Return the timeout in seconds for a blob of `byte_count` bytes. A slower store counts as one that lacks it."""
    return 5 + byte_count / _MIN_BYTES_PER_SECOND
