"""The client side of Hyperledger Fabric and of the embedded ledger, with block validation and the blob store."""

import os

# gRPC's C core would print every failed connection, which the client already reports as a LedgerError.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# gRPC's fork handlers can abort a forked simulation worker. No child process uses its parent's connections.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
