"""Byzantine behaviours. Each patches a service in its own process; the ledger and the other services are unmodified."""

import io
import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from fedloom.aggregation import AggregationReport, ServerState
from fedloom.ledger.contract import Contract
from fedloom.ledger.errors import LedgerError
from fedloom.ledger.profile import MAIN_CHANNEL
from fedloom.ledger.store.blob_store import BlobKey
from fedloom.ledger.store.server import Caller
from fedloom.tensors import weights
from fedloom_aggregator import round_processor
from fedloom_aggregator.access_control import LedgerAccessPolicy
from fedloom_aggregator.phase_timer import PhaseTimer
from fedloom_node import update_encoder


def wrap_attribute(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Patch `owner.name(...)` to call `wrapper(original, ...)` for the rest of the process's life."""
    original = getattr(owner, name)
    patch.object(owner, name, lambda *arguments, **keywords: wrapper(original, *arguments, **keywords)).start()


def attest_wrong_model() -> None:
    """Make an aggregator add 1 to every weight of the model that it attests."""

    def compute_wrong_round(compute_round: Any, *arguments: Any) -> tuple[ServerState, AggregationReport]:
        state, report = compute_round(*arguments)
        wrong_model = {name: tensor + tensor.dtype.type(1) for name, tensor in state.model.items()}
        return replace(state, model=wrong_model), report

    wrap_attribute(round_processor, "compute_round", compute_wrong_round)


def attest_twice() -> None:
    """Make an aggregator have two different attestations endorsed before either commits, and then send a third."""

    def submit_conflicting(
        submit_raw: Any, contract: Contract, function: str, arguments: Mapping[str, Any], *rest: Any, **keywords: Any
    ) -> Any:
        if function != "Attest" or not arguments["round"]:
            return submit_raw(contract, function, arguments, *rest, **keywords)
        payloads = [
            json.dumps({"job": contract.job_name, **arguments, "model": model_digest})
            for model_digest in (arguments["model"], "0" * 64)
        ]
        for transaction in [contract.client.propose(MAIN_CHANNEL, function, payload).endorse() for payload in payloads]:
            with suppress(LedgerError):
                transaction.commit()
        return submit_raw(contract, function, {**arguments, "model": "1" * 64})

    wrap_attribute(Contract, "submit_raw", submit_conflicting)


def close_immediately() -> None:
    """Make an aggregator vote to end every phase without waiting for its timeout."""
    wrap_attribute(PhaseTimer, "check_timeout", lambda *_: True)


def permit_nothing() -> None:
    """Make an aggregator refuse every update."""
    wrap_attribute(round_processor, "validate_update", lambda *_: "we permit nothing")


def withhold_updates_from(victim: str) -> None:
    """Make a store answer the organisation `victim` as if it had no updates."""
    _patch_served_updates(lambda caller, path: None if caller.organisation == victim else path)


def serve_wrong_bytes() -> None:
    """Make a store serve each update with its bytes reversed."""
    _patch_served_updates(lambda caller, path: _FakeBlobFile(io.BytesIO(path.read_bytes()[::-1]).read))


def serve_slowly() -> None:
    """Make a store serve one byte every half second in place of an update."""

    def read_slowly(_size: int) -> bytes:
        time.sleep(0.5)
        return b"."

    _patch_served_updates(lambda caller, path: _FakeBlobFile(read_slowly))


def serve_endless_stream() -> None:
    """Make a store serve an endless stream of zeros in place of an update."""
    _patch_served_updates(lambda caller, path: _FakeBlobFile(bytes))


def send_false_header() -> None:
    """Make a node submit a file whose safetensors header declares a tensor of 1 TiB."""
    header = json.dumps({"huge": {"dtype": "U8", "shape": [1 << 40], "data_offsets": [0, 1 << 40]}}).encode()
    wrap_attribute(update_encoder, "encode_update", lambda *_: len(header).to_bytes(8, "little") + header)


def send_wrong_tensors() -> None:
    """Make a node submit an update whose first parameter has the wrong shape."""

    def encode_with_wrong_shape(encode_update: Any, layout: weights.Layout, *arguments: Any) -> bytes:
        tensors = weights.from_bytes(encode_update(layout, *arguments))
        return weights.to_bytes(tensors | {layout.parameters[0]: np.zeros(1, np.int16)})

    wrap_attribute(update_encoder, "encode_update", encode_with_wrong_shape)


def _patch_served_updates(substitute: Callable[[Caller, Path], Any]) -> None:
    """Serve `substitute(caller, path)` in place of an update's `path` when another aggregator requests it."""

    def authorise_read(original: Any, policy: LedgerAccessPolicy, caller: Caller, key: BlobKey) -> Any:
        path = original(policy, caller, key)
        return substitute(caller, path) if path and key.round_number and caller.role == "aggregator" else path

    wrap_attribute(LedgerAccessPolicy, "authorise_read", authorise_read)


class _FakeBlobFile(io.RawIOBase):
    """Acts as both a blob's `Path` and the file that it opens. Its content comes from `read_bytes(size)`."""

    def __init__(self, read_bytes: Callable[[int], bytes]) -> None:
        self._read_bytes = read_bytes

    def open(self, mode: str) -> "_FakeBlobFile":
        """Imitate `Path.open`."""
        return self

    def read(self, size: int = -1) -> bytes:
        """Return the next bytes."""
        return self._read_bytes(size)
