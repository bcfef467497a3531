"""The simulation of one transaction against a channel's state: it serves the shim's requests and records them."""

from collections import defaultdict
from hashlib import sha256
from typing import Any

from fabric_protos.ledger.queryresult.kv_query_result_pb2 import KV
from fabric_protos.ledger.rwset.kvrwset.kv_rwset_pb2 import HashedRWSet, KVRWSet
from fabric_protos.ledger.rwset.rwset_pb2 import TxReadWriteSet
from fabric_protos.peer import chaincode_shim_pb2 as shim

from fedloom.embedded.chain import Chain
from fedloom.ledger.profile import CHAINCODE, POOL_CHANNEL, POOL_COLLECTION
from fedloom.ledger.validation import StateKey, Version

Message = shim.ChaincodeMessage


class ShimError(Exception):
    """A shim request cannot be served. The chaincode receives the message as the request's error."""


class TransactionSimulator:
    """Records a transaction's reads and writes. As on Fabric, reads ignore the writes, and an empty value deletes."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self._reads: dict[tuple[str, str], Version | None] = {}  # By collection and key.
        self._writes: dict[tuple[str, str], bytes] = {}
        self._purges: set[tuple[str, str]] = set()
        self._has_read_range = False

    def handle_request(self, message_type: int, payload: bytes) -> bytes:
        """Serve one state request of the shim and return the response's payload. Raise ShimError if unsupported."""
        match message_type:
            case Message.GET_STATE:
                request = shim.GetState.FromString(payload)
                return self._read_value(request.collection, request.key)
            case Message.GET_STATE_MULTIPLE:
                request = shim.GetStateMultiple.FromString(payload)
                values = [self._read_value(request.collection, key) for key in request.keys]
                return bytes(shim.GetStateMultipleResult(values=values).SerializeToString())
            case Message.GET_STATE_BY_RANGE:
                return bytes(self._read_page(shim.GetStateByRange.FromString(payload)).SerializeToString())
            case Message.QUERY_STATE_CLOSE:
                pass
            case Message.WRITE_BATCH_STATE:
                for record in shim.WriteBatchState.FromString(payload).rec:
                    self._record_write(record.type, record)
            case Message.PUT_STATE:
                self._record_write(message_type, shim.PutState.FromString(payload))
            case Message.DEL_STATE | Message.PURGE_PRIVATE_DATA:
                self._record_write(message_type, shim.DelState.FromString(payload))
            case _:
                raise ShimError(f"the embedded ledger does not support {Message.Type.Name(message_type)}")
        return b""

    def get_private_values(self) -> dict[StateKey, bytes]:
        """Return the private values that the transaction writes, by hashed key."""
        return {
            self._build_key(*collection_key): value
            for collection_key, value in self._writes.items()
            if collection_key[0] and value
        }

    def build_read_write_set(self) -> bytes:
        """Return the serialised TxReadWriteSet: public reads and writes in full, and private ones as hashes."""
        public = KVRWSet()
        hashed: dict[str, Any] = defaultdict(HashedRWSet)
        private: dict[str, Any] = defaultdict(KVRWSet)
        for (collection, key), read in sorted(self._reads.items()):
            version = {"block_num": read.block_number, "tx_num": read.transaction_index} if read else None
            if collection:
                hashed[collection].hashed_reads.add(key_hash=_compute_hash(key.encode()), version=version)
            else:
                public.reads.add(key=key, version=version)
        for (collection, key), value in sorted(self._writes.items()):
            (private[collection] if collection else public).writes.add(key=key, is_delete=not value, value=value)
            if collection:
                hashed[collection].hashed_writes.add(
                    key_hash=_compute_hash(key.encode()),
                    is_delete=not value,
                    value_hash=_compute_hash(value),
                    is_purge=(collection, key) in self._purges,
                )
        collections = [
            {
                "collection_name": name,
                "hashed_rwset": hashed[name].SerializeToString(),
                "pvt_rwset_hash": _compute_hash(private[name].SerializeToString()),
            }
            for name in sorted(hashed)
        ]
        namespace_set = {
            "namespace": CHAINCODE,
            "rwset": public.SerializeToString(),
            "collection_hashed_rwset": collections,
        }
        return bytes(TxReadWriteSet(ns_rwset=[namespace_set]).SerializeToString())

    def _build_key(self, collection: str, key: str) -> StateKey:
        if not collection:
            return StateKey(CHAINCODE, "", key.encode())
        if (self.chain.name, collection) != (POOL_CHANNEL, POOL_COLLECTION):
            raise ShimError(f"channel {self.chain.name} has no collection {collection}")
        return StateKey(CHAINCODE, collection, _compute_hash(key.encode()))

    def _read_value(self, collection: str, name: str) -> bytes:
        key = self._build_key(collection, name)
        version, value = self.chain.database.read_state(self.chain.name, key)
        self._reads[collection, name] = version
        if not (collection and version):
            return value
        private = self.chain.database.read_private(self.chain.name, key, value)
        if private is None:
            raise ShimError("private data matching public hash version is not available")
        return private

    def _read_page(self, request: Any) -> Any:
        page = shim.QueryMetadata.FromString(request.metadata)
        if request.collection or page.pageSize < 1 or self._writes:
            raise ShimError("a range read must be paged and of public state, in a transaction that writes nothing")
        self._has_read_range = True
        start = self._build_key("", page.bookmark or request.startKey)
        rows = self.chain.database.read_range(self.chain.name, start, request.endKey.encode(), page.pageSize + 1)
        entries = [KV(namespace=CHAINCODE, key=name.decode(), value=value) for name, value in rows]
        next_page_start = entries.pop().key if len(entries) > page.pageSize else ""
        return shim.QueryResponse(
            results=[{"resultBytes": entry.SerializeToString()} for entry in entries],
            metadata=shim.QueryResponseMetadata(
                fetched_records_count=len(entries), bookmark=next_page_start
            ).SerializeToString(),
        )

    def _record_write(self, message_type: int, request: Any) -> None:
        if self._has_read_range:
            raise ShimError("a transaction that has read a range cannot write")
        if message_type not in (Message.PUT_STATE, Message.DEL_STATE, Message.PURGE_PRIVATE_DATA):
            raise ShimError(f"the embedded ledger does not support {Message.Type.Name(message_type)}")
        collection_key = (request.collection, request.key)
        self._build_key(*collection_key)
        self._writes[collection_key] = request.value if message_type == Message.PUT_STATE else b""
        if message_type == Message.PURGE_PRIVATE_DATA:
            self._purges.add(collection_key)
        else:
            self._purges.discard(collection_key)


def _compute_hash(content: bytes) -> bytes:
    """Return the SHA-256 of `content`. As in Fabric, an empty value has an empty hash."""
    return sha256(content).digest() if content else b""
