"""Serialising an update into the file that leaves the node."""

from functools import cached_property

from fedloom.aggregation.secure.grouping import TensorGrouping
from fedloom.aggregation.secure.secret_sharing import encode_shared_update
from fedloom.ledger.contract import Contract
from fedloom.protocol.reveals import read_public_keys
from fedloom.service.job_context import JobContext
from fedloom.tensors.update import WITHHELD_FILE, Update, encode_update, make_label
from fedloom.training.dp.budgets import is_withheld


class UpdateEncoder:
    """Serialises one job's updates: in plaintext, or as encrypted secret shares if the job is secret-shared."""

    def __init__(self, contract: Contract, context: JobContext) -> None:
        self._contract = contract
        self._context = context

    def encode_update(self, update: Update, round_number: int, client_index: int) -> bytes:
        """Return the file for `update`, labelled with its job, round and client so that it cannot be replayed."""
        if is_withheld(update):
            return WITHHELD_FILE
        label = make_label(self._contract.job_name, round_number, client_index)
        if self._context.job.privacy.secret_shared:
            return encode_shared_update(self._grouping, update, label, self._public_keys)
        return encode_update(self._context.torch_model.layout, update, label)

    @cached_property
    def _grouping(self) -> TensorGrouping:
        return TensorGrouping(self._context.torch_model.layout, self._context.torch_model.get_weights())

    @cached_property
    def _public_keys(self) -> list[bytes]:
        return read_public_keys(self._contract, self._context.record.members)
