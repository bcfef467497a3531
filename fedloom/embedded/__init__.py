"""A ledger in one process, for one machine: Fabric's chaincode protocol, Gateway and blocks, without consensus."""
